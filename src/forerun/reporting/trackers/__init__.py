"""TensorBoard, Weights & Biases and MLflow, each fed from a run's logs by its own process."""
