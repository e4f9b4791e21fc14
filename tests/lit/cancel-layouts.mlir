// RUN: opt-tool %s --decompose --cancel-layouts --split-input-file | FileCheck %s

// A residual block with its channels first. Its activation and its sum end up with them last.
// CHECK-LABEL: func.func @only_the_ends_of_a_network_change_layout
// CHECK:       "ow.permute"(%arg0) {dims = array<i64: 0, 2, 3, 1>}
// CHECK:       %[[FIRST:[0-9]+]] = "ow.contract"
// CHECK-NEXT:  %[[ACTIVE:[0-9]+]] = "ow.relu"(%[[FIRST]])
// CHECK-NEXT:  "ow.windows"(%[[ACTIVE]])
// CHECK:       %[[SECOND:[0-9]+]] = "ow.contract"
// CHECK-NEXT:  %[[SUM:[0-9]+]] = "ow.add"(%[[SECOND]], %[[ACTIVE]])
// CHECK-NEXT:  %[[Y:[0-9]+]] = "ow.permute"(%[[SUM]]) {dims = array<i64: 0, 3, 1, 2>}
// CHECK-NEXT:  return %[[Y]]
func.func @only_the_ends_of_a_network_change_layout(%x: tensor<2x4x7x9xf32>, %v: tensor<3x2x4x6xf32>, %w: tensor<1x1x6x6xf32>) -> tensor<2x6x5x8xf32> {
  %0 = "ow.permute"(%x) {dims = array<i64: 0, 2, 3, 1>} : (tensor<2x4x7x9xf32>) -> tensor<2x7x9x4xf32>
  %1 = "ow.conv2d"(%0, %v) : (tensor<2x7x9x4xf32>, tensor<3x2x4x6xf32>) -> tensor<2x5x8x6xf32>
  %2 = "ow.permute"(%1) {dims = array<i64: 0, 3, 1, 2>} : (tensor<2x5x8x6xf32>) -> tensor<2x6x5x8xf32>
  %3 = "ow.relu"(%2) : (tensor<2x6x5x8xf32>) -> tensor<2x6x5x8xf32>
  %4 = "ow.permute"(%3) {dims = array<i64: 0, 2, 3, 1>} : (tensor<2x6x5x8xf32>) -> tensor<2x5x8x6xf32>
  %5 = "ow.conv2d"(%4, %w) : (tensor<2x5x8x6xf32>, tensor<1x1x6x6xf32>) -> tensor<2x5x8x6xf32>
  %6 = "ow.permute"(%5) {dims = array<i64: 0, 3, 1, 2>} : (tensor<2x5x8x6xf32>) -> tensor<2x6x5x8xf32>
  %7 = "ow.add"(%6, %3) : (tensor<2x6x5x8xf32>, tensor<2x6x5x8xf32>) -> tensor<2x6x5x8xf32>
  return %7 : tensor<2x6x5x8xf32>
}

// -----

// CHECK-LABEL: func.func @axes_follow_their_tensor
// CHECK:       %[[PRODUCT:[0-9]+]] = "ow.contract"
// CHECK-NEXT:  %[[JOINED:[0-9]+]] = "ow.concat"(%[[PRODUCT]], %[[PRODUCT]]) {axis = 3 : i64}
// CHECK-NEXT:  "ow.sum"(%[[JOINED]]) {axis = array<i64: 1, 2>}
func.func @axes_follow_their_tensor(%x: tensor<2x7x9x4xf32>, %w: tensor<3x2x4x6xf32>) -> tensor<2x12x1x1xf32> {
  %0 = "ow.conv2d"(%x, %w) : (tensor<2x7x9x4xf32>, tensor<3x2x4x6xf32>) -> tensor<2x5x8x6xf32>
  %1 = "ow.permute"(%0) {dims = array<i64: 0, 3, 1, 2>} : (tensor<2x5x8x6xf32>) -> tensor<2x6x5x8xf32>
  %2 = "ow.concat"(%1, %1) {axis = 1} : (tensor<2x6x5x8xf32>, tensor<2x6x5x8xf32>) -> tensor<2x12x5x8xf32>
  %3 = "ow.sum"(%2) {axis = array<i64: 2, 3>} : (tensor<2x12x5x8xf32>) -> tensor<2x12x1x1xf32>
  return %3 : tensor<2x12x1x1xf32>
}

// -----

// CHECK-LABEL: func.func @a_reshape_across_the_channels_keeps_its_order
// CHECK:       %[[FIRST:[0-9]+]] = "ow.permute"(%{{[0-9]+}}) {dims = array<i64: 0, 3, 1, 2>}
// CHECK-NEXT:  "ow.reshape"(%[[FIRST]])
func.func @a_reshape_across_the_channels_keeps_its_order(%x: tensor<2x7x9x4xf32>, %w: tensor<3x2x4x6xf32>) -> tensor<2x30x8xf32> {
  %0 = "ow.conv2d"(%x, %w) : (tensor<2x7x9x4xf32>, tensor<3x2x4x6xf32>) -> tensor<2x5x8x6xf32>
  %1 = "ow.permute"(%0) {dims = array<i64: 0, 3, 1, 2>} : (tensor<2x5x8x6xf32>) -> tensor<2x6x5x8xf32>
  %2 = "ow.reshape"(%1) {shape = array<i64: 2, 30, 8>} : (tensor<2x6x5x8xf32>) -> tensor<2x30x8xf32>
  return %2 : tensor<2x30x8xf32>
}
