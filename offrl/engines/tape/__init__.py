"""The CPU engine: trace a step once, then replay it as a list of instructions in compiled code.

`trace` watches PyTorch run the step, `lowering` turns each operation into instructions through a `Program`,
`tape` gives them memory, and `machine` runs them.
"""
