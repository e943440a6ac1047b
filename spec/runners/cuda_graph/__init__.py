"""The step on a GPU: padded to a few shapes, on fixed buffers, replayed from CUDA graphs.

The host sends what it knows, queues the whole step, and waits once, for the tokens. The next step's draft passes are
already queued by then, so the device works on while the host reports and plans:

    host     look up, stage, queue   learn from the last step   wait   report, plan, look up, stage, queue
    device        ...draft        pick   forward   draw, walk, commit   draft for the next step...        pick

The same code runs on a CPU, in Triton's interpreter, with each graph's function simply called.
"""
