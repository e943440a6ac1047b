"""The step on a GPU: padded to a few shapes, on fixed buffers, replayed from CUDA graphs.

There is one host-device sync a step, to read the sampled tokens. The next step's draft passes are already queued by
then, so the device works on while the host reports and plans:

    host     look up, fill, launch   learn from the last step   wait   report, plan, look up, fill, launch
    device        ...draft        pick   forward   draw, walk, commit   draft for the next step...        pick

The same code runs on a CPU, in Triton's interpreter, with each graph's function simply called.
"""
