# keras-resnet tune tfds:cifar10 --config tuning/cifar10-depth-shortcut.job.yaml --out runs/cifar10-search
depths: [8, 14, 20]
shortcuts: [A, B, C, none]
strategy: halving
epochs: 12
