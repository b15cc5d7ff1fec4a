"""Installs one top-level package, `official`, with models/ and utils/ inside it."""

import re
from pathlib import Path

from setuptools import find_packages, setup

VERSION = re.findall(r'__version__ = "(.*)"', Path("official/__init__.py").read_text())[0]
INSIDE_OFFICIAL = ("models", "utils")
# We use private names of TensorFlow, so later minor versions wait until they have been tested.
TENSORFLOW = ">=2.20,<2.23"  # 2.20 is the last release with a build for TPUs
LITERT = "ai-edge-litert>=2.4.1,<3"  # 2.0 cannot be imported beside TensorFlow 2.20
ONNX = ["onnxruntime>=1.32,<2", "tf2onnx>=1.17,<2"]
BOTO3 = "boto3>=1.35,<2"
HEIF = "pillow-heif>=1.9,<2"

setup(
    name="reference-zoo",
    version=VERSION,
    description="Reference models for TensorFlow and Keras 3, on one training driver",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=sorted(
        {
            name if name.startswith("official") else f"official.{name}"
            for name in find_packages(include=["official*", "models*", "utils*"])
        }
    ),
    package_dir={"official": "official"} | {f"official.{name}": name for name in INSIDE_OFFICIAL},
    package_data={
        "official": ["py.typed"],
        "official.utils": ["weights/*/settings.json", "weights/*/checkpoints/*"],
        "official.utils.benchmark": ["*.cfg"],
        "official.utils.kernels": ["*.cc", "*.h"],
        "official.utils.report": ["*.html"],
        "official.utils.run": ["reference_runs/*.json"],
    },
    # Each lower bound has been run. `.ci/wheel --resolution lowest-direct` runs them again.
    install_requires=[
        "absl-py>=2.1,<3",
        "chardet>=7.8,<8",
        "defusedxml>=0.7.1,<1",  # with it, openpyxl refuses XML that expands without bound
        "filelock>=3.16,<5",
        "google-crc32c>=1.7,<2",
        "huggingface-hub>=0.30,<3",
        "ijson>=3.6,<4",
        "importlib-resources>=6.0,<8",  # TFDS needs it to download, and does not say so
        "jinja2>=3.1,<4",
        "keras>=3.16,<3.17",  # we use a few of its private names, which any release may change
        "matplotlib>=3.8.4,<4",
        "ml-dtypes>=0.5.1,<1",
        "mlperf-logging>=4.1.1,<5",
        "numpy>=2.0,<3",
        "openpyxl>=3.1.5,<4",
        "pillow>=11.3,<14",  # 11.3 is the first whose wheels read AVIF
        "protobuf>=6.33.6,<8",  # 6.31 warns at each import of TensorFlow 2.20
        "psutil>=6.0,<8",
        "pyarrow>=27,<29",
        "pydantic>=2.9,<3",
        "pyyaml>=6.0,<7",
        "safetensors>=0.5,<1",
        "scikit-learn>=1.5,<2",
        "tensorboard>=2.20,<3",
        f"tensorflow{TENSORFLOW}",
        "tensorflow-datasets>=4.9.10,<4.10",  # we give its private downloader a timeout
        "tokenizers>=0.21,<1",  # 1.x gives no offsets
        "tqdm>=4.66,<5",
    ],
    # There is no `tpu` extra. tensorflow-tpu writes the same files as tensorflow and must replace
    # it, whereas an extra can only add.
    extras_require={
        # 2.21 does not find the libcusolver that it installs (TensorFlow's issue 113541).
        "gpu": [f"tensorflow[and-cuda]{TENSORFLOW},!=2.21.*"],
        "heic": [HEIF],
        # tf-keras needs the TensorFlow of its own number, and the bridge uses private names.
        "legacy": ["tensorflow-estimator==2.15.0", "tf-keras==2.22.*", "tf-slim==1.1.0"],
        "litert": [LITERT],
        # MLflow's client, and what its default store, a SQLite file, needs.
        "mlflow": ["mlflow-skinny>=3.19,<4", "alembic>=1.20,<2", "sqlalchemy>=2.1,<3"],
        "onnx": ONNX,
        "sagemaker": [BOTO3],
        "text": ["tensorflow-text==2.22.*"],  # each release needs the TensorFlow of its number
        "wandb": ["wandb>=0.32,<1"],
        "compare": ["timm>=1,<2", "torch>=2.13,<3", "transformers>=5.27.1,<6"],
        "dev": [
            LITERT,
            BOTO3,
            HEIF,
            *ONNX,
            "hypothesis",
            "mypy",
            "optuna",
            "pytest",
            "pytest-xdist",
            "ruff",
            "setuptools",
            "types-openpyxl",
            "types-psutil",
            "types-pyyaml",
            "types-tqdm",
        ],
    },
)
