"""Run a command once no other holds the same lock.

Usage: python in_turn.py LOCK COMMAND...
"""

import fcntl
import subprocess
import sys

if __name__ == "__main__":
    lock, *command = sys.argv[1:]
    with open(lock, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        sys.exit(subprocess.run(command).returncode)
