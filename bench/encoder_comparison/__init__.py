"""The comparison with CTranslate2, sentence-transformers and ONNX Runtime."""
