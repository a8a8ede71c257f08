"""The CPU engine, which traces a step once and then replays it as a list of instructions in compiled code.

A step of a small network spends most of its time in PyTorch's overhead for each operation. The replay has none.

How a step becomes instructions, with `torch.rsqrt(x)` as the example:

1. `trace` runs the step in PyTorch, and sees each operation go by: `rsqrt(x)`. `calls` notes the user's line.
2. `lowering` has a rule for that operation, which spells it in the machine's own: `SQRT`, `DIV`.
3. `program` makes an `Instruction` of each, whose operands are the tensors of the trace, with their strides.
4. `passes` drops the instructions whose results nothing reads, and joins and reorders others. For several threads,
   `waves` groups those that can run at once. `memory` gives every operand an address, and writes each instruction as a
   row of integers, as `machine/instruction_set` lays it out.
5. `machine` runs those rows at every call of `Tape.run`, after `draws` has made the random numbers.

To support another PyTorch operation, add a rule to the module for its kind in `lowering/`, and an expression that uses
it to `tests/engines/tape/test_lowering.py`. If the machine's operations cannot spell it, first add an `Op` to its group
in `machine/instruction_set`, and a branch to the kernel that `machine/kernels` names for that group.
"""
