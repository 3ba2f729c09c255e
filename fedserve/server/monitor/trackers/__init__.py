"""Hands each round to TensorBoard, MLflow and the task's `on_round`. No round waits for them."""
