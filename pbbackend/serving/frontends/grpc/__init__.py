"""KServe v2 over gRPC, with the stream that Triton adds."""
