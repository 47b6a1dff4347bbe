"""Compiles a model under a budget, in pieces that the tape sees as single ops.

A compiled graph is one node of autograd's, whose backward wants all that it saved at once. So it is
cut after each large product, where the compiler fuses next to nothing anyway. Inductor compiles
each piece, and its forward is called as one op. A step then keeps, swaps or replays a piece's
results as it does any op's. The pieces do not depend on the budget, so no plan compiles anything.

    backend.py   takes the graphs that torch.compile traces during a step, and compiles their pieces
    layout.py    keeps images channels last from piece to piece
    cuts.py      chooses where to cut a graph, and makes the pieces
    halves.py    compiles a piece's forward and its backward
    masks.py     takes the drawing of dropout's masks out of a forward
    piece_op.py  turns a piece's compiled forward into an op
    shell.py     lets a step start before a model that was compiled in place does
"""
