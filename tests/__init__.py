import os
import sys

# Containers often forbid bytecode files. Each rank and program would then compile the package anew.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
