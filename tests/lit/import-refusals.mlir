// RUN: opt-tool %s --fuse --split-input-file --verify-diagnostics
// RUN: opt-tool %s --lower --split-input-file --verify-diagnostics
// RUN: opt-tool %s --lower --target vulkan --split-input-file --verify-diagnostics

func.func @an_op_without_a_rule(%a: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @below {{opweave cannot read bufferization.to_buffer}}
  %m = bufferization.to_buffer %a : tensor<4xf32> to memref<4xf32>
  return %a : tensor<4xf32>
}

// -----

func.func @an_op_inside_a_body(%a: tensor<4xf32>) -> tensor<4xf32> {
  %y = linalg.map ins(%a : tensor<4xf32>) outs(%a : tensor<4xf32>) (%x: f32, %out: f32) {
    // expected-error @below {{opweave cannot read complex.create}}
    %z = complex.create %x, %x : complex<f32>
    %r = complex.abs %z : complex<f32>
    linalg.yield %r : f32
  }
  return %y : tensor<4xf32>
}

// -----

// expected-error @below {{tensor<*xf32> is not a scalar or a ranked tensor}}
func.func @an_argument_without_a_rank(%a: tensor<*xf32>) -> tensor<*xf32> {
  return %a : tensor<*xf32>
}

// -----

func.func @tosa_that_upstream_cannot_lower(%a: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @below {{tosa.custom}}
  %y = tosa.custom %a {domain_name = "a", operator_name = "b", implementation_attrs = ""} : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}
