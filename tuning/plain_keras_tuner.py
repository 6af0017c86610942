"""A search with nothing but Keras Tuner and the hypermodel: python tuning/plain_keras_tuner.py"""

import keras_tuner
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_resnet as kr

if __name__ == "__main__":
    digits = load_digits()
    pixels = digits.images[..., None] * (255 / 16)
    x, x_val, y, y_val = train_test_split(pixels, digits.target, stratify=digits.target, random_state=0)

    hypermodel = kr.ResNetHyperModel(input_shape=(8, 8, 1), classes=10, depths=[8, 14], shortcuts=["A", "B"])
    tuner = keras_tuner.RandomSearch(hypermodel, "val_accuracy", max_trials=3, directory="runs", project_name="plain")
    tuner.search(x, y, validation_data=(x_val, y_val), epochs=5, verbose=2)
    tuner.results_summary()
    print(kr.export(tuner.get_best_models()[0], "saved_models/plain"))
