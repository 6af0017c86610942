from pathlib import Path

from setuptools import find_packages, setup

JAX_VERSIONS = ">=0.7.2"
JAX = [f"jax{JAX_VERSIONS}"]
ONNX = ["onnx>=1.19,<2", "onnxruntime>=1.22,<2", "tf2onnx>=1.17,<2"]
LITERT = ["ai-edge-litert>=2.1,<3"]
# Not a requirement, because its wheels bundle x265, which is under the GPL.
HEIC = ["pillow-heif>=1.0,<2"]
TEST = [
    *HEIC,
    *JAX,
    *ONNX,
    *LITERT,
    "hypothesis>=6.179,<7",
    "psutil>=7,<8",
    "pytest>=9,<10",
    "pytest-xdist>=3,<4",
    "tifffile>=2025.1",
]

setup(
    name="keras-resnet-kit",
    description="Residual networks on Keras 3: build, train, search and export for TF Serving",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.11",
    packages=find_packages(include=["keras_resnet*"]),
    package_data={"keras_resnet": ["py.typed", "reports/templates/*.html", "serving/deployment/*"]},
    entry_points={"console_scripts": ["keras-resnet = keras_resnet.cli:main"]},
    # `make test-lowest` runs the tests on the lower bounds.
    install_requires=[
        # The export check lists the ops of the newest TensorFlow that the oldest supported server lacks.
        "tensorflow>=2.20,<2.23",
        # Earlier releases can't open a model that a later one saved.
        "keras>=3.15,<3.17",
        "keras-tuner>=1.4.8,<1.5",
        "tensorflow-datasets>=4.9.10,<5",
        "tensorflow-serving-api>=2.19,<3",
        "defusedxml>=0.7.1,<1",
        "filelock>=3.16,<5",
        "grpcio>=1.68,<2",
        "huggingface-hub>=1.2,<3",
        "imagecodecs>=2024.12.30",
        "jinja2>=3.1,<4",
        "joblib>=1.4,<2",
        "matplotlib>=3.9,<4",
        "ml-dtypes>=0.5.1,<1",
        # TensorFlow 2.22 fails to import beside NumPy 2.6.
        "numpy>=2.0.2,<2.6",
        "opencv-python-headless>=4.10.0.84",
        "pillow>=11.3,<14",
        "pycocotools>=2.0.8,<3",
        "pydantic>=2.11,<3",
        "pyyaml>=6.0.2,<7",
        "requests>=2.32.2,<3",
        "rich>=14,<16",
        "rich-argparse>=1.7,<2",
        "safetensors>=0.5,<1",
        "scikit-learn>=1.6,<2",
        "scipy>=1.14,<2",
        "tensorboard>=2.20,<3",
        "threadpoolctl>=3.5,<4",
        "tqdm>=4.66.3,<5",
        "wrapt>=1.17,<3",
        # Needed but not declared by tensorflow-datasets and by keras-tuner.
        "importlib-resources>=6.4,<8",
        "six>=1.16,<2",
    ],
    extras_require={
        "gpu": ["tensorflow[and-cuda]>=2.20,<2.23"],
        "jax": JAX,
        # CUDA 12 is also TensorFlow's, so both GPU extras fit in one environment.
        "jax-gpu": [f"jax[cuda12]{JAX_VERSIONS}"],
        "heic": HEIC,
        "onnx": ONNX,
        "litert": LITERT,
        "test": TEST,
        "dev": [
            *TEST,
            "import-linter>=2.18,<3",
            "mypy>=2.5,<2.6",
            "ruff>=0.17,<0.18",
            "types-defusedxml",
            "types-PyYAML>=6",
            "types-requests>=2.32",
            "types-tqdm>=4.66",
        ],
    },
)
