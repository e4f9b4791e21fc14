// RUN: opt-tool %s --decompose --fold-scales --split-input-file | FileCheck %s

// CHECK-LABEL: func.func @a_batch_norm_leaves_only_a_bias
// CHECK:       %[[FILTER:[0-9]+]] = "ow.mul"({{.*}}) : (tensor<3x2x4x6xf32>, tensor<3x2x4x6xf32>)
// CHECK:       %[[PRODUCT:[0-9]+]] = "ow.contract"(%{{[0-9]+}}, %[[FILTER]])
// CHECK:       %[[BIAS:[0-9]+]] = "ow.broadcast_to"({{.*}} : (tensor<6xf32>)
// CHECK-NEXT:  %[[Y:[0-9]+]] = "ow.add"(%[[PRODUCT]], %[[BIAS]])
// CHECK-NEXT:  return %[[Y]]
func.func @a_batch_norm_leaves_only_a_bias(%x: tensor<2x7x9x4xf32>, %w: tensor<3x2x4x6xf32> {ow.weight = "w"}, %mean: tensor<6xf32> {ow.weight = "mean"}, %var: tensor<6xf32> {ow.weight = "var"}, %gain: tensor<6xf32> {ow.weight = "gain"}, %bias: tensor<6xf32> {ow.weight = "bias"}) -> tensor<2x5x8x6xf32> {
  %c = "ow.conv2d"(%x, %w) : (tensor<2x7x9x4xf32>, tensor<3x2x4x6xf32>) -> tensor<2x5x8x6xf32>
  %y = "ow.batch_norm"(%c, %mean, %var, %gain, %bias) {epsilon = 1.0e-5 : f64, axis = 3} : (tensor<2x5x8x6xf32>, tensor<6xf32>, tensor<6xf32>, tensor<6xf32>, tensor<6xf32>) -> tensor<2x5x8x6xf32>
  return %y : tensor<2x5x8x6xf32>
}

// -----

// The filter would be scaled in every call.
// CHECK-LABEL: func.func @a_scale_that_is_an_input_stays
// CHECK:       %[[PRODUCT:[0-9]+]] = "ow.contract"(%{{[0-9]+}}, %arg2)
// CHECK:       "ow.mul"(%[[PRODUCT]],
func.func @a_scale_that_is_an_input_stays(%x: tensor<2x7x9x4xf32>, %gain: tensor<6xf32>, %w: tensor<3x2x4x6xf32> {ow.weight = "w"}) -> tensor<2x5x8x6xf32> {
  %c = "ow.conv2d"(%x, %w) : (tensor<2x7x9x4xf32>, tensor<3x2x4x6xf32>) -> tensor<2x5x8x6xf32>
  %g = "ow.broadcast_to"(%gain) {shape = array<i64: 2, 5, 8, 6>} : (tensor<6xf32>) -> tensor<2x5x8x6xf32>
  %y = "ow.mul"(%c, %g) : (tensor<2x5x8x6xf32>, tensor<2x5x8x6xf32>) -> tensor<2x5x8x6xf32>
  return %y : tensor<2x5x8x6xf32>
}

// -----

// CHECK-LABEL: func.func @a_convolution_with_another_reader_is_not_repeated
// CHECK:       %[[PRODUCT:[0-9]+]] = "ow.contract"(%{{[0-9]+}}, %arg1)
// CHECK-NOT:   "ow.contract"
// CHECK:       return %{{[0-9]+}}, %[[PRODUCT]]
func.func @a_convolution_with_another_reader_is_not_repeated(%x: tensor<2x7x9x4xf32>, %w: tensor<3x2x4x6xf32> {ow.weight = "w"}, %gain: tensor<6xf32> {ow.weight = "gain"}) -> (tensor<2x5x8x6xf32>, tensor<2x5x8x6xf32>) {
  %c = "ow.conv2d"(%x, %w) : (tensor<2x7x9x4xf32>, tensor<3x2x4x6xf32>) -> tensor<2x5x8x6xf32>
  %g = "ow.broadcast_to"(%gain) {shape = array<i64: 2, 5, 8, 6>} : (tensor<6xf32>) -> tensor<2x5x8x6xf32>
  %y = "ow.mul"(%c, %g) : (tensor<2x5x8x6xf32>, tensor<2x5x8x6xf32>) -> tensor<2x5x8x6xf32>
  return %y, %c : tensor<2x5x8x6xf32>, tensor<2x5x8x6xf32>
}

// -----

// There are as many columns as channels, so only the weight's own shape tells them apart.
// CHECK-LABEL: func.func @a_scale_along_another_axis_stays
// CHECK:       %[[PRODUCT:[0-9]+]] = "ow.contract"(%{{[0-9]+}}, %arg1)
// CHECK:       "ow.mul"(%[[PRODUCT]],
func.func @a_scale_along_another_axis_stays(%x: tensor<2x7x7x4xf32>, %w: tensor<3x2x4x6xf32> {ow.weight = "w"}, %gain: tensor<6x1xf32> {ow.weight = "gain"}) -> tensor<2x5x6x6xf32> {
  %c = "ow.conv2d"(%x, %w) : (tensor<2x7x7x4xf32>, tensor<3x2x4x6xf32>) -> tensor<2x5x6x6xf32>
  %g = "ow.broadcast_to"(%gain) {shape = array<i64: 2, 5, 6, 6>} : (tensor<6x1xf32>) -> tensor<2x5x6x6xf32>
  %y = "ow.mul"(%c, %g) : (tensor<2x5x6x6xf32>, tensor<2x5x6x6xf32>) -> tensor<2x5x6x6xf32>
  return %y : tensor<2x5x6x6xf32>
}
