"""Installs one top-level package, `official`, with models/ and utils/ inside it."""

from setuptools import find_packages, setup

INSIDE_OFFICIAL = ("models", "utils")

setup(
    name="reference-zoo",
    version="0.1.0",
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
        "official.utils.benchmark": ["*.cfg"],
        "official.utils.report": ["*.html"],
    },
    install_requires=[
        "absl-py>=2.1",
        "filelock>=3.16",
        "huggingface-hub>=0.30",
        "importlib-resources",  # TFDS needs it to download, and does not say so
        "jinja2>=3.1",
        "keras~=3.16",
        "matplotlib>=3.8",
        "ml-dtypes>=0.5",
        "mlperf-logging~=4.1",
        "numpy>=2.0",
        "pillow>=11.0",
        "psutil>=6.0",
        "pydantic~=2.9",
        "pyyaml>=6.0",
        "safetensors>=0.5",
        "scikit-learn>=1.5",
        "tensorboard~=2.22.0",
        "tensorflow~=2.22.0",
        "tensorflow-datasets~=4.9.10",
        "tokenizers>=0.21,<1",  # 1.x gives no offsets
        "tqdm>=4.66",
    ],
    extras_require={
        "gpu": ["tensorflow[and-cuda]~=2.22.0"],
        "litert": ["ai-edge-litert>=2.0"],
        "sagemaker": ["boto3>=1.35"],
        "compare": ["torch", "transformers"],
        "dev": [
            "ai-edge-litert>=2.0",
            "boto3>=1.35",
            "build",
            "hypothesis",
            "mypy",
            "pytest",
            "pytest-xdist",
            "ruff",
            "setuptools",
            "types-psutil",
            "types-pyyaml",
            "types-tqdm",
        ],
    },
)
