"""Export to formats that run without daod: an ONNX model, or a torchvision state dict."""
