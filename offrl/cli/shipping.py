"""These commands put a trained policy to use."""

from typing import Any

import click

import offrl
from offrl.cli import options
from offrl.cli.options import table


def _describe_export(result: dict[str, Any]) -> str:
    rows = [("checkpoint", result["checkpoint"])]
    rows += [("input", _describe_tensor(tensor)) for tensor in result["inputs"]]
    rows += [("output", _describe_tensor(tensor)) for tensor in result["outputs"]]
    for file in result["files"]:
        ties = f", apart from {file['near_ties']} near-ties" if file["near_ties"] else ""
        rows.append(("wrote", f"{file['path']}, which agrees with the policy on {file['rows']} made-up rows{ties}"))
    return table(rows)


def _describe_tensor(tensor: dict[str, Any]) -> str:
    shape = ", ".join(map(str, tensor["shape"]))
    return f"{tensor['name']}: {tensor['dtype']} ({shape})"


@click.command(epilog="Example: offrl export runs/a policy.onnx")
@click.argument("run")
@click.argument("out")
@options.algo
@options.checkpoint
@click.option("--raw", is_flag=True, help="Take the log's own columns and labels, and flag unfamiliar rows. ONNX only.")
@options.overwrite
@options.prints(_describe_export)
def export(**arguments: Any) -> dict[str, Any]:
    """Write the policy of RUN as a file that runs without offrl.

    OUT ends in .onnx, or in .pt2 for a torch.export program. Any other name is a folder that gets both.
    """
    return offrl.export(**arguments)


def _describe_predictions(result: dict[str, Any]) -> str:
    rows = [("wrote", result["path"]), ("checkpoint", result["checkpoint"]), ("rows", f"{result['rows']:,}")]
    if result["unfamiliar"] is not None:
        rows.append(("unfamiliar", f"{result['unfamiliar']:,} with new labels, new gaps or far-off values"))
    return table(rows)


@click.command(epilog="Example: offrl predict runs/a today.csv decisions.csv")
@click.argument("run")
@click.argument("source", metavar="INPUT")
@click.argument("out")
@options.algo
@options.checkpoint
@click.option("--strict", is_flag=True, help="Refuse new labels, and gaps in columns that had none in training.")
@click.option("--decimal", metavar=".|,", help="The decimal mark, where 1.234 could be either.")
@click.option("--encoding", metavar="NAME", help="Of text that is not UTF-8, UTF-16 or Windows-1252.")
@click.option("--sheet", metavar="NAME", help="Of a workbook.")
@options.overwrite
@options.prints(_describe_predictions)
def predict(**arguments: Any) -> dict[str, Any]:
    """Add the action that RUN would take to each row of a table.

    INPUT has the columns of the log that RUN learned from, or else obs_0, obs_1 and so on. OUT ends in .csv, .parquet
    or .jsonl.
    """
    written = offrl.predict(**arguments)
    return vars(written) | {"path": str(written.path)}


COMMANDS = [export, predict]
