import sys

from fx2trt.cli import main

sys.exit(main())
