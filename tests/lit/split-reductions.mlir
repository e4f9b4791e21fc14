// RUN: opt-tool %s --decompose --split-reductions --split-input-file | FileCheck %s

// CHECK-LABEL: func.func @a_long_sum_is_split_for_the_threads
// CHECK:       %[[PARTS:.+]] = "ow.sum"
// CHECK-NEXT:  "ow.sum"(%[[PARTS]])
func.func @a_long_sum_is_split_for_the_threads(%x: tensor<10000000xf32>) -> tensor<1xf32> {
  %y = "ow.sum"(%x) {axis = array<i64: 0>} : (tensor<10000000xf32>) -> tensor<1xf32>
  return %y : tensor<1xf32>
}

// -----

// CHECK-LABEL: func.func @a_short_sum_is_not
// CHECK-NEXT:  %[[Y:.+]] = "ow.sum"
// CHECK-NEXT:  return %[[Y]]
func.func @a_short_sum_is_not(%x: tensor<100xf32>) -> tensor<1xf32> {
  %y = "ow.sum"(%x) {axis = array<i64: 0>} : (tensor<100xf32>) -> tensor<1xf32>
  return %y : tensor<1xf32>
}

// -----

// CHECK-LABEL: func.func @few_columns_are_summed_in_parts_along_their_own_axes
// CHECK-NEXT:  "ow.sum"{{.*}} -> tensor<20x1x48xf32>
// CHECK-NEXT:  "ow.sum"{{.*}} -> tensor<1x1x48xf32>
func.func @few_columns_are_summed_in_parts_along_their_own_axes(%x: tensor<20x300x48xf32>) -> tensor<1x1x48xf32> {
  %y = "ow.sum"(%x) {axis = array<i64: 0, 1>} : (tensor<20x300x48xf32>) -> tensor<1x1x48xf32>
  return %y : tensor<1x1x48xf32>
}

// -----

// CHECK-LABEL: func.func @a_short_last_axis_is_summed_after_a_far_one
// CHECK-NEXT:  %[[FAR:.+]] = "ow.sum"{{.*}}axis = array<i64: 0>
// CHECK-NEXT:  "ow.sum"(%[[FAR]]) {axis = array<i64: 2>}
func.func @a_short_last_axis_is_summed_after_a_far_one(%x: tensor<100x7x4xf32>) -> tensor<1x7x1xf32> {
  %y = "ow.sum"(%x) {axis = array<i64: 0, 2>} : (tensor<100x7x4xf32>) -> tensor<1x7x1xf32>
  return %y : tensor<1x7x1xf32>
}

// -----

// The slice's length is symbolic, but at most 100.
// CHECK-LABEL: func.func @a_part_of_a_short_axis_is_not
// CHECK:       %[[Y:.+]] = "ow.sum"
// CHECK-NEXT:  return %[[Y]]
func.func @a_part_of_a_short_axis_is_not(%x: tensor<100xf32>, %n: tensor<?xf32, ["n"]>) -> tensor<1xf32> {
  %part = "ow.slice"(%x) {shape = ["n"], starts = array<i64: 0>, steps = array<i64: 1>} : (tensor<100xf32>) -> tensor<?xf32, ["n"]>
  %y = "ow.sum"(%part) {axis = array<i64: 0>} : (tensor<?xf32, ["n"]>) -> tensor<1xf32>
  return %y : tensor<1xf32>
}
