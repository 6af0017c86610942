# keras-resnet tune photos/ --config tuning/photos-pretrained.job.yaml --out runs/photos-search
weights: imagenet
depths: [18, 34, 50]
shortcuts: [B]
