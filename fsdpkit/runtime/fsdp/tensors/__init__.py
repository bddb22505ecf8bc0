"""Sharded tensors that act as plain ones.

Note [Kinds of tensor]

A stock DTensor is not the tensor that it stands for: a slice of it is a copy, a sum of it is one rank's part, and it
refuses plain operands. A script that was written for one GPU meets all of that outside `forward`. So a model under
a recipe hands out tensors of its own, of which there are three kinds:

ShardedTensor        A weight, a gradient, or a result of the same shape, such as an optimizer's moment. Each rank
                     has some rows of it: its local shard. It passes for a DTensor with other libraries.
WholeView            A view of one, such as `weight[0]` or `weight.T`. It has all the values, writes them back when
                     they change, and gathers again when they are out of date.
UnshardedParameter   What `module.weight` is in a stock layer's forward: FSDP's gathered copy, at no extra cost.

An operation on a ShardedTensor takes one of three ways, which `operations.py` lists:

    a question about its shape or dtype  ──▶  answered on the spot
    elementwise, or a total such as a norm  ──▶  on the local shards (`on_shards.py`), as optimizers need for speed
    anything else  ──▶  gather, run the plain operation, write changes back (`on_wholes.py`)

The third way is right for any operation, so what nobody has thought of is slow and never wrong. Whatever records a
gradient takes it too, so that each rank computes its own whole gradient, which is then averaged like any other.
"""
