import sys

from stereotax.cli.main import main

sys.exit(main())
