from pathlib import Path

from setuptools import find_packages, setup

JAX_VERSIONS = ">=0.10.2,<0.12"
JAX = [f"jax{JAX_VERSIONS}"]
ONNX = ["onnx>=1.24,<2", "onnxruntime>=1.32,<2", "tf2onnx>=1.17,<2"]
LITERT = ["ai-edge-litert>=2.4,<3"]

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
    install_requires=[
        # The export check lists the ops of this TensorFlow that the oldest supported server lacks.
        "tensorflow>=2.22.1,<2.23",
        "keras>=3.16,<3.17",
        "keras-tuner>=1.4.8,<1.5",
        "tensorflow-datasets>=4.9.10,<5",
        "tensorflow-serving-api>=2.21,<3",
        "filelock>=3.20,<5",
        "grpcio>=1.86,<2",
        "huggingface-hub>=2.8,<3",
        "imagecodecs>=2026.3",
        "jinja2>=3.1,<4",
        "joblib>=1.6,<2",
        "matplotlib>=3.11,<4",
        "ml-dtypes>=0.7,<1",
        "numpy>=2.4,<3",
        "opencv-python-headless>=4.10",
        "pi-heif>=1.4,<2",
        "pillow>=13,<14",
        "pydantic>=2.14,<3",
        "pyyaml>=6,<7",
        "requests>=2.34,<3",
        "rich>=13.9,<16",
        "rich-argparse>=1.7,<2",
        "safetensors>=0.8,<1",
        "scikit-learn>=1.9,<2",
        "scipy>=1.17,<2",
        "tensorboard>=2.22,<3",
        "threadpoolctl>=3.8,<4",
        "tqdm>=4.70,<5",
        "wrapt>=2.5,<3",
        # Needed but not declared by tensorflow-datasets and by keras-tuner.
        "importlib-resources>=7,<8",
        "six>=1.17,<2",
    ],
    extras_require={
        "gpu": ["tensorflow[and-cuda]>=2.22.1,<2.23"],
        "jax": JAX,
        # CUDA 12 is also TensorFlow's, so both GPU extras fit in one environment.
        "jax-gpu": [f"jax[cuda12]{JAX_VERSIONS}"],
        "onnx": ONNX,
        "litert": LITERT,
        "dev": [
            *JAX,
            *ONNX,
            *LITERT,
            "hypothesis>=6.179,<7",
            "import-linter>=2.18,<3",
            "mypy>=2.5,<2.6",
            "psutil>=7,<8",
            "pytest>=9,<10",
            "pytest-xdist>=3,<4",
            "ruff>=0.17,<0.18",
            "tifffile>=2026.3",
            "types-PyYAML",
            "types-requests",
            "types-tqdm",
        ],
    },
)
