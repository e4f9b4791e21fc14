// RUN: opt-tool %s --canonicalize --fuse --split-input-file | FileCheck %s

// The patterns that models are made of, as PyTorch spells them.

// CHECK-LABEL: func.func @rms_norm_is_one_kernel
// CHECK-NEXT:  %[[Y:.+]] = "ow.fusion"
// CHECK-NOT:   "ow.fusion"
// CHECK:       return %[[Y]]
func.func @rms_norm_is_one_kernel(%x: tensor<3x20xf32>, %w: tensor<20xf32>) -> tensor<3x20xf32> {
  %two = "ow.constant"() {value = dense<2.0> : tensor<f32>} : () -> tensor<f32>
  %twos = "ow.broadcast_to"(%two) {shape = array<i64: 3, 20>} : (tensor<f32>) -> tensor<3x20xf32>
  %squares = "ow.pow"(%x, %twos) : (tensor<3x20xf32>, tensor<3x20xf32>) -> tensor<3x20xf32>
  %mean = "ow.mean"(%squares) {axis = array<i64: 1>} : (tensor<3x20xf32>) -> tensor<3x1xf32>
  %small = "ow.constant"() {value = dense<1.0e-6> : tensor<f32>} : () -> tensor<f32>
  %epsilon = "ow.broadcast_to"(%small) {shape = array<i64: 3, 1>} : (tensor<f32>) -> tensor<3x1xf32>
  %sum = "ow.add"(%mean, %epsilon) : (tensor<3x1xf32>, tensor<3x1xf32>) -> tensor<3x1xf32>
  %scale = "ow.rsqrt"(%sum) : (tensor<3x1xf32>) -> tensor<3x1xf32>
  %scales = "ow.broadcast_to"(%scale) {shape = array<i64: 3, 20>} : (tensor<3x1xf32>) -> tensor<3x20xf32>
  %unit = "ow.mul"(%x, %scales) : (tensor<3x20xf32>, tensor<3x20xf32>) -> tensor<3x20xf32>
  %weights = "ow.broadcast_to"(%w) {shape = array<i64: 3, 20>} : (tensor<20xf32>) -> tensor<3x20xf32>
  %y = "ow.mul"(%weights, %unit) : (tensor<3x20xf32>, tensor<3x20xf32>) -> tensor<3x20xf32>
  return %y : tensor<3x20xf32>
}

// -----

// CHECK-LABEL: func.func @silu_with_its_gate_is_one_kernel
// CHECK-NEXT:  %[[Y:.+]] = "ow.fusion"
// CHECK-NEXT:  ^bb0
// CHECK-NEXT:  "ow.silu"
// CHECK-NEXT:  "ow.mul"
// CHECK-NOT:   "ow.fusion"
// CHECK:       return %[[Y]]
func.func @silu_with_its_gate_is_one_kernel(%gate: tensor<?x20xbf16, ["n"]>, %up: tensor<?x20xbf16, ["n"]>) -> tensor<?x20xbf16, ["n"]> {
  %open = "ow.silu"(%gate) : (tensor<?x20xbf16, ["n"]>) -> tensor<?x20xbf16, ["n"]>
  %y = "ow.mul"(%open, %up) : (tensor<?x20xbf16, ["n"]>, tensor<?x20xbf16, ["n"]>) -> tensor<?x20xbf16, ["n"]>
  return %y : tensor<?x20xbf16, ["n"]>
}

// -----

// CHECK-LABEL: func.func @a_masked_softmax_is_one_kernel
// CHECK-NEXT:  %[[Y:.+]] = "ow.fusion"
// CHECK-NOT:   "ow.fusion"
// CHECK:       return %[[Y]]
func.func @a_masked_softmax_is_one_kernel(%scores: tensor<2x3x20xf32>, %mask: tensor<3x20xf32>) -> tensor<2x3x20xf32> {
  %masks = "ow.broadcast_to"(%mask) {shape = array<i64: 2, 3, 20>} : (tensor<3x20xf32>) -> tensor<2x3x20xf32>
  %logits = "ow.add"(%scores, %masks) : (tensor<2x3x20xf32>, tensor<2x3x20xf32>) -> tensor<2x3x20xf32>
  %y = "ow.softmax"(%logits) {axis = array<i64: 2>} : (tensor<2x3x20xf32>) -> tensor<2x3x20xf32>
  return %y : tensor<2x3x20xf32>
}

// -----

// CHECK-LABEL: func.func @add_with_relu_is_one_kernel
// CHECK-NEXT:  %[[Y:.+]] = "ow.fusion"
// CHECK-NEXT:  ^bb0
// CHECK-NEXT:  "ow.add"
// CHECK-NEXT:  "ow.relu"
// CHECK-NOT:   "ow.fusion"
// CHECK:       return %[[Y]]
func.func @add_with_relu_is_one_kernel(%a: tensor<3x20xf32>, %b: tensor<3x20xf32>) -> tensor<3x20xf32> {
  %sum = "ow.add"(%a, %b) : (tensor<3x20xf32>, tensor<3x20xf32>) -> tensor<3x20xf32>
  %y = "ow.relu"(%sum) : (tensor<3x20xf32>) -> tensor<3x20xf32>
  return %y : tensor<3x20xf32>
}

// -----

// CHECK-LABEL: func.func @rope_by_halves_is_one_kernel
// CHECK-NEXT:  %[[Y:.+]] = "ow.fusion"
// CHECK-NOT:   "ow.fusion"
// CHECK:       return %[[Y]]
func.func @rope_by_halves_is_one_kernel(%x: tensor<2x3x8xf32>, %cos: tensor<3x8xf32>, %sin: tensor<3x8xf32>) -> tensor<2x3x8xf32> {
  %first = "ow.slice"(%x) {shape = array<i64: 2, 3, 4>, starts = array<i64: 0, 0, 0>, steps = array<i64: 1, 1, 1>} : (tensor<2x3x8xf32>) -> tensor<2x3x4xf32>
  %second = "ow.slice"(%x) {shape = array<i64: 2, 3, 4>, starts = array<i64: 0, 0, 4>, steps = array<i64: 1, 1, 1>} : (tensor<2x3x8xf32>) -> tensor<2x3x4xf32>
  %negated = "ow.negate"(%second) : (tensor<2x3x4xf32>) -> tensor<2x3x4xf32>
  %partners = "ow.concat"(%negated, %first) {axis = 2 : i64} : (tensor<2x3x4xf32>, tensor<2x3x4xf32>) -> tensor<2x3x8xf32>
  %c = "ow.broadcast_to"(%cos) {shape = array<i64: 2, 3, 8>} : (tensor<3x8xf32>) -> tensor<2x3x8xf32>
  %s = "ow.broadcast_to"(%sin) {shape = array<i64: 2, 3, 8>} : (tensor<3x8xf32>) -> tensor<2x3x8xf32>
  %along = "ow.mul"(%x, %c) : (tensor<2x3x8xf32>, tensor<2x3x8xf32>) -> tensor<2x3x8xf32>
  %across = "ow.mul"(%partners, %s) : (tensor<2x3x8xf32>, tensor<2x3x8xf32>) -> tensor<2x3x8xf32>
  %y = "ow.add"(%along, %across) : (tensor<2x3x8xf32>, tensor<2x3x8xf32>) -> tensor<2x3x8xf32>
  return %y : tensor<2x3x8xf32>
}

// -----

// The sines and cosines are a table that all heads and layers share.
// CHECK-LABEL: func.func @interleaved_rope_is_one_kernel_after_its_table
// CHECK-NEXT:  %[[TABLE:.+]]:2 = "ow.fusion"
// CHECK-NOT:   "ow.fusion"
// CHECK:       "ow.sin"
// CHECK:       %[[Y:.+]] = "ow.fusion"
// CHECK-NOT:   "ow.fusion"
// CHECK:       return %[[Y]]
func.func @interleaved_rope_is_one_kernel_after_its_table(%x: tensor<2x3x10xf32>, %angles: tensor<3x4xf32>) -> tensor<2x3x10xf32> {
  %y = "ow.rotate_pairs"(%x, %angles) {interleaved = true} : (tensor<2x3x10xf32>, tensor<3x4xf32>) -> tensor<2x3x10xf32>
  return %y : tensor<2x3x10xf32>
}

// -----

// CHECK-LABEL: func.func @transposes_fold_into_their_matmul
// CHECK-NEXT:  %[[Y:.+]] = "ow.fusion"
// CHECK-NEXT:  ^bb0(%[[A:.+]]: tensor<2x8x3xf32>, %[[B:.+]]: tensor<2x5x8xf32>):
// CHECK-NEXT:  "ow.contract"(%[[A]], %[[B]])
// CHECK-NEXT:  "ow.yield"
// CHECK-NOT:   "ow.fusion"
// CHECK:       return %[[Y]]
func.func @transposes_fold_into_their_matmul(%a: tensor<2x8x3xf32>, %b: tensor<2x5x8xf32>) -> tensor<2x3x5xf32> {
  %at = "ow.transpose"(%a) {axis_1 = 2 : i64, axis_2 = 1 : i64} : (tensor<2x8x3xf32>) -> tensor<2x3x8xf32>
  %bt = "ow.transpose"(%b) {axis_1 = 2 : i64, axis_2 = 1 : i64} : (tensor<2x5x8xf32>) -> tensor<2x8x5xf32>
  %y = "ow.matmul"(%at, %bt) : (tensor<2x3x8xf32>, tensor<2x8x5xf32>) -> tensor<2x3x5xf32>
  return %y : tensor<2x3x5xf32>
}

// -----

// CHECK-LABEL: func.func @aliases_launch_nothing
// CHECK-SAME:  (%[[X:[a-z0-9]+]]: tensor<2x3x8xf32>,
// CHECK-NEXT:  %[[Y:.+]] = "ow.reshape"(%[[X]])
// CHECK-NEXT:  return %[[Y]]
func.func @aliases_launch_nothing(%x: tensor<2x3x8xf32>, %key: tensor<i64>) -> tensor<1x2x6x4xf32> {
  %kept = "ow.dropout"(%x, %key) {p = 0.0 : f64} : (tensor<2x3x8xf32>, tensor<i64>) -> tensor<2x3x8xf32>
  %split = "ow.reshape"(%kept) {shape = array<i64: 2, 3, 2, 4>} : (tensor<2x3x8xf32>) -> tensor<2x3x2x4xf32>
  %flat = "ow.flatten"(%split) {end_dim = 2 : i64, start_dim = 1 : i64} : (tensor<2x3x2x4xf32>) -> tensor<2x6x4xf32>
  %batch = "ow.unsqueeze"(%flat) {axis = 0 : i64} : (tensor<2x6x4xf32>) -> tensor<1x2x6x4xf32>
  %detached = "ow.stop_gradient"(%batch) : (tensor<1x2x6x4xf32>) -> tensor<1x2x6x4xf32>
  %y = "ow.cast"(%detached) {dtype = "f32"} : (tensor<1x2x6x4xf32>) -> tensor<1x2x6x4xf32>
  return %y : tensor<1x2x6x4xf32>
}
