from pathlib import Path
from xml.etree import ElementTree

from setuptools import find_packages, setup

PACKAGE = "tkdnn_ros"
manifest = ElementTree.parse("package.xml")


def shared_files(*folders):
    """One `data_files` entry for each folder that holds files, subfolders included."""
    by_folder = {}
    for folder in folders:
        for path in sorted(Path(folder).rglob("*")):
            if path.is_file() and path.suffix not in (".pyc", ".lock"):
                by_folder.setdefault(f"share/{PACKAGE}/{path.parent}", []).append(str(path))
    return list(by_folder.items())


setup(
    name=PACKAGE,
    version=manifest.findtext("version"),
    description=manifest.findtext("description"),
    license=manifest.findtext("license"),
    python_requires=">=3.10",
    packages=find_packages(include=[PACKAGE, f"{PACKAGE}.*"]),
    package_data={PACKAGE: ["py.typed", "backends/tensorrt/kernels/*", "tools/compare/*.css", "tools/compare/*.html"]},
    data_files=[
        ("share/ament_index/resource_index/packages", [f"resource/{PACKAGE}"]),
        (f"share/{PACKAGE}", ["package.xml"]),
        *shared_files("launch", "config", "engines", "examples"),
    ],
    # OpenCV, TensorRT and rclpy are not listed: a robot has its own, which pip must not shadow.
    install_requires=[
        # From 17, its FFmpeg notices lost H.265 frames, and can leave frames on the GPU.
        # 19 refuses `metadata_errors`, without which the earlier ones fail on tags that are not UTF-8.
        "av>=17,<19",
        "filelock",
        "huggingface_hub",
        "jinja2",
        "mcap>=1.2",
        "matplotlib",
        "ml_dtypes!=0.7.0",  # onnx imports it, and this release takes 0.7 s to load
        "numba>=0.59",
        "numpy>=1.21",
        "onnx>=1.16",
        "onnxruntime>=1.17",
        # 1.19 to 1.26 abort where cores are offline, as in an Orin's default power mode.
        "onnxruntime<1.19; platform_machine == 'aarch64' and python_version < '3.11'",
        "onnxruntime>=1.27; platform_machine == 'aarch64' and python_version >= '3.11'",
        "pillow",
        "pooch",
        "pycocotools",
        "PyYAML",
        "rich",
        "rosbags>=0.11",
        "scipy>=1.11.3",  # Ubuntu 22.04's 1.8 is not made for numpy 1.26
        "simplejpeg>=1.8",
        "zstandard",
    ],
    extras_require={
        # JetPack's OpenCV and cv_bridge break under numpy 2.
        "jetson": ["numpy<2", "pycuda>=2025.1.2"],
        "opencv": ["opencv-python-headless"],
        # For `colcon test`: Ubuntu 22.04's own are too old, and ROS's plugins do not load under the newest pytest.
        "test": ["pytest>=7,<8", "hypothesis>=6.90", "psutil"],
    },
    entry_points={
        "console_scripts": [
            "detector = tkdnn_ros.node.main:main",
            "player = tkdnn_ros.playback.player:main",
            "tkdnn = tkdnn_ros.cli.main:main",
        ]
    },
    zip_safe=False,
)
