// RUN: opt-tool %s --lower | FileCheck %s
// RUN: opt-tool %examples/mlp.mlir --autodiff --fuse --lower --target cpu | FileCheck %s

// Every stage prints and parses back, and a pass leaves alone what it has done already.
// RUN: opt-tool %s --fuse | opt-tool - --fuse --to-linalg | opt-tool - --expand-math --to-vector \
// RUN:   | opt-tool - --to-llvm --lower | FileCheck %s

// CHECK-NOT: {{"ow\.|func\.func|linalg\.|scf\.|arith\.|math\.|unrealized}}
// CHECK:     llvm.func
// CHECK-NOT: {{"ow\.|func\.func|linalg\.|scf\.|arith\.|math\.|unrealized}}
func.func @only_llvm_is_left(%buffer: !ow.buffer<tensor<3xf32>>, %x: tensor<3xf32>) -> tensor<3xf32> {
  %y = "ow.while_loop"(%x) ({
  ^bb0(%state: tensor<3xf32>):
    %total = "ow.sum"(%state) {axis = array<i64: 0>} : (tensor<3xf32>) -> tensor<1xf32>
    %scalar = "ow.reshape"(%total) {shape = array<i64>} : (tensor<1xf32>) -> tensor<f32>
    %limit = "ow.constant"() {value = dense<9.0> : tensor<f32>} : () -> tensor<f32>
    %more = "ow.greater"(%limit, %scalar) : (tensor<f32>, tensor<f32>) -> tensor<i1>
    "ow.yield"(%more) : (tensor<i1>) -> ()
  }, {
  ^bb0(%state: tensor<3xf32>):
    %next = "ow.exp"(%state) : (tensor<3xf32>) -> tensor<3xf32>
    "ow.buffer_store"(%buffer, %next) : (!ow.buffer<tensor<3xf32>>, tensor<3xf32>) -> ()
    "ow.yield"(%next) : (tensor<3xf32>) -> ()
  }) : (tensor<3xf32>) -> tensor<3xf32>
  return %y : tensor<3xf32>
}
