import sys

from tkdnn_ros.cli.main import main

sys.exit(main())
