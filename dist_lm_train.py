"""Run one rank of a training job: python dist_lm_train.py FLAGS --rank I"""

import sys

from highball.cli.rank import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
