"""A Keras model that tells the points outside a circle from those inside."""

import os

os.environ.setdefault("KERAS_BACKEND", "jax")  # any back end will do

import keras
import numpy as np

import fedserve


def make_model() -> keras.Model:
    layers = [keras.layers.Dense(32, "relu"), keras.layers.BatchNormalization(momentum=0.9)]
    return keras.Sequential([keras.Input((2,)), *layers, keras.layers.Dense(2)])


def points(seed: int) -> tuple[np.ndarray, np.ndarray]:
    inputs = np.random.default_rng(seed).normal(size=(500, 2)).astype(np.float32)
    return inputs, (np.linalg.norm(inputs, axis=1) > 1.2).astype(int)


def make_task(seed: int) -> fedserve.Task:
    keras.utils.set_random_seed(seed)
    return fedserve.Task(make_model(), validation=points(100))
