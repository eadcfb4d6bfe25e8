"""`shardtok run` as a Ray job: the same job file, flags and exit status.

    ray job submit --working-dir . -- python jobs/tokenize_corpus.py jobs/examples/corpus.yaml

Ray puts the working directory on every node's import path, so nodes need the libraries only.
"""

import sys

from pipeline.cli.app import main

if __name__ == "__main__":
    sys.argv.insert(1, "run")
    main()
