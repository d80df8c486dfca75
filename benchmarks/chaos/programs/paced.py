"""The tests' program that makes every call of the library, slowed so that faults find it. paced.py STEPS"""

import sys
import time

import mixed

import closeranks as cr


def checkpoint(*states, checkpoint=cr.checkpoint, **options):
    time.sleep(0.1)
    checkpoint(*states, **options)


cr.checkpoint = checkpoint
mixed.main(int(sys.argv[1]))
# Its lines from before a move may have gone down with their node, so this one cannot be compared.
(cr.output_dir() / f"steps-{cr.rank()}.txt").unlink(missing_ok=True)
