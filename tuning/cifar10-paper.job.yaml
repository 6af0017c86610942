# keras-resnet train tfds:cifar10 --config tuning/cifar10-paper.job.yaml --out runs/cifar10-paper
# The paper's ResNet-20: 64,000 steps on all 50,000 training images.
depth: 20
shortcut: A
recipe: paper
val_fraction: 0
