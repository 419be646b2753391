import sys

from rocmimg.cli.main import main

sys.exit(main())
