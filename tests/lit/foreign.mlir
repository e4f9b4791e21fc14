// RUN: opt-tool %s --fuse --split-input-file --verify-diagnostics
// RUN: opt-tool %s --lower --split-input-file --verify-diagnostics
// RUN: opt-tool %s --lower --target vulkan --split-input-file --verify-diagnostics

func.func @tosa_is_refused(%a: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @below {{tosa.tanh is not an ow op}}
  %0 = tosa.tanh %a : (tensor<4xf32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

func.func @the_op_that_computes_is_blamed(%a: tensor<4xf32>) -> tensor<4xf32> {
  %empty = tensor.empty() : tensor<4xf32>
  // expected-error @below {{linalg.add is not an ow op}}
  %0 = linalg.add ins(%a, %a : tensor<4xf32>, tensor<4xf32>) outs(%empty : tensor<4xf32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

func.func @one_foreign_op_among_ours(%a: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "ow.exp"(%a) : (tensor<4xf32>) -> tensor<4xf32>
  // expected-error @below {{arith.addf is not an ow op}}
  %1 = arith.addf %0, %a : tensor<4xf32>
  return %1 : tensor<4xf32>
}
