import sys

from tkdnn_ros.node.main import main

sys.exit(main())
