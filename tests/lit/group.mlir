// RUN: opt-tool %s --group | FileCheck %s

// CHECK-LABEL: func.func @a_contraction_takes_the_ops_after_it
// CHECK-NEXT:    "ow.fusion"
// CHECK:           "ow.contract"
// CHECK-NEXT:      "ow.tanh"
// CHECK-NOT:     "ow.fusion"
func.func @a_contraction_takes_the_ops_after_it(%x: tensor<2x3xf32>, %w: tensor<3x4xf32>) -> tensor<2x4xf32> {
  %p = "ow.contract"(%x, %w) {subscripts = "mk,kn->mn"} : (tensor<2x3xf32>, tensor<3x4xf32>) -> tensor<2x4xf32>
  %y = "ow.tanh"(%p) : (tensor<2x4xf32>) -> tensor<2x4xf32>
  return %y : tensor<2x4xf32>
}

// CHECK-LABEL: func.func @a_reader_at_other_indices_is_another_kernel
// CHECK-NEXT:    "ow.fusion"
// CHECK:           "ow.contract"
// CHECK:         "ow.fusion"
// CHECK:           "ow.contract"
func.func @a_reader_at_other_indices_is_another_kernel(%x: tensor<2x3xf32>, %w: tensor<3x4xf32>) -> tensor<2x3xf32> {
  %p = "ow.contract"(%x, %w) {subscripts = "mk,kn->mn"} : (tensor<2x3xf32>, tensor<3x4xf32>) -> tensor<2x4xf32>
  %y = "ow.contract"(%p, %w) {subscripts = "mn,kn->mk"} : (tensor<2x4xf32>, tensor<3x4xf32>) -> tensor<2x3xf32>
  return %y : tensor<2x3xf32>
}
