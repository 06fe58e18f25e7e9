"""Our graphs as ONNX graphs. A value is [batch, *shape], or [batch, steps, *shape] with padding after each sequence."""
