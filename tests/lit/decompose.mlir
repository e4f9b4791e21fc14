// RUN: opt-tool %s --decompose --split-input-file | FileCheck %s

// CHECK-LABEL: func.func @a_matmul_is_a_contraction
// CHECK-SAME:  (%[[X:.+]]: tensor<2x3xf32>, %[[W:.+]]: tensor<3x4xf32>)
// CHECK-NEXT:  %[[Y:.+]] = "ow.contract"(%[[X]], %[[W]]) {subscripts = "mk,kn->mn"}
// CHECK-NEXT:  return %[[Y]]
func.func @a_matmul_is_a_contraction(%x: tensor<2x3xf32>, %w: tensor<3x4xf32>) -> tensor<2x4xf32> {
  %y = "ow.matmul"(%x, %w) : (tensor<2x3xf32>, tensor<3x4xf32>) -> tensor<2x4xf32>
  return %y : tensor<2x4xf32>
}

// -----

// CHECK-LABEL: func.func @softmax_subtracts_its_maximum
// CHECK:       "ow.reduce_max"
// CHECK:       %[[SHIFTED:.+]] = "ow.sub"
// CHECK-NEXT:  %[[E:.+]] = "ow.exp_weight"(%[[SHIFTED]])
// CHECK-NEXT:  "ow.sum"(%[[E]])
// CHECK-NOT:   "ow.softmax"
func.func @softmax_subtracts_its_maximum(%x: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %y = "ow.softmax"(%x) {axis = array<i64: 1>} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  return %y : tensor<2x3xf32>
}

// -----

// CHECK-LABEL: func.func @an_f16_sum_rounds_once
// CHECK-NEXT:  %[[WIDE:.+]] = "ow.cast"({{.+}}) {dtype = "f32"}
// CHECK-NEXT:  %[[SUM:.+]] = "ow.sum"(%[[WIDE]])
// CHECK-NEXT:  "ow.cast"(%[[SUM]]) {dtype = "f16"}
func.func @an_f16_sum_rounds_once(%x: tensor<2x3xf16>) -> tensor<2x1xf16> {
  %y = "ow.sum"(%x) {axis = array<i64: 1>} : (tensor<2x3xf16>) -> tensor<2x1xf16>
  return %y : tensor<2x1xf16>
}

// -----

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

// CHECK-LABEL: func.func @a_concat_of_several_stays_one_op
// CHECK-NEXT:  %[[Y:.+]] = "ow.concat"
// CHECK-NEXT:  return %[[Y]]
func.func @a_concat_of_several_stays_one_op(%x: tensor<2xf32>) -> tensor<10xf32> {
  %y = "ow.concat"(%x, %x, %x, %x, %x) {axis = 0} : (tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<10xf32>
  return %y : tensor<10xf32>
}

// -----

// CHECK-LABEL: func.func @stop_gradient_leaves_nothing
// CHECK-SAME:  (%[[X:.+]]: tensor<2xf32>)
// CHECK-NEXT:  return %[[X]]
func.func @stop_gradient_leaves_nothing(%x: tensor<2xf32>) -> tensor<2xf32> {
  %y = "ow.stop_gradient"(%x) : (tensor<2xf32>) -> tensor<2xf32>
  return %y : tensor<2xf32>
}

// -----

// CHECK-LABEL: func.func @only_the_taken_elements_are_widened
// CHECK-NEXT:  %[[TAKEN:.+]] = "ow.take"(%arg0, %arg1) : {{.*}} -> tensor<3xbf16>
// CHECK-NEXT:  "ow.cast"(%[[TAKEN]])
func.func @only_the_taken_elements_are_widened(%x: tensor<9xbf16>, %i: tensor<3xi64>) -> tensor<3xf32> {
  %wide = "ow.cast"(%x) {dtype = "f32"} : (tensor<9xbf16>) -> tensor<9xf32>
  %y = "ow.take"(%wide, %i) : (tensor<9xf32>, tensor<3xi64>) -> tensor<3xf32>
  return %y : tensor<3xf32>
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

// CHECK-LABEL: func.func @few_columns_are_summed_in_parts_along_their_own_axes
// CHECK-NEXT:  "ow.sum"{{.*}} -> tensor<20x1x48xf32>
// CHECK-NEXT:  "ow.sum"{{.*}} -> tensor<1x1x48xf32>
func.func @few_columns_are_summed_in_parts_along_their_own_axes(%x: tensor<20x300x48xf32>) -> tensor<1x1x48xf32> {
  %y = "ow.sum"(%x) {axis = array<i64: 0, 1>} : (tensor<20x300x48xf32>) -> tensor<1x1x48xf32>
  return %y : tensor<1x1x48xf32>
}

// -----

// CHECK-LABEL: func.func @a_product_that_nothing_differentiates_is_a_reduction
// CHECK-NOT:   "ow.cumulative"
// CHECK:       "ow.reduce_product"{{.*}} -> tensor<3x1xf64>
func.func @a_product_that_nothing_differentiates_is_a_reduction(%x: tensor<3x9xf32>) -> tensor<3x1xf32> {
  %y = "ow.prod"(%x) {axis = array<i64: 1>} : (tensor<3x9xf32>) -> tensor<3x1xf32>
  return %y : tensor<3x1xf32>
}

// -----

// With a stride of 2, at most 2 of a window's 3 offsets reach a position.
// CHECK-LABEL: func.func @windows_are_added_only_where_they_land_and_are_kept
// CHECK:       %[[ALL:.+]] = "ow.spread_windows"{{.*}} -> tensor<11x2xf32>
// CHECK-NEXT:  %[[KEPT:.+]] = "ow.slice"(%[[ALL]]){{.*}} -> tensor<9x2xf32>
// CHECK-NEXT:  "ow.sum"(%[[KEPT]])
func.func @windows_are_added_only_where_they_land_and_are_kept(%x: tensor<5x3xf32>) -> tensor<9xf32> {
  %y = "ow.overlap_add"(%x) {axes = array<i64: 0>, lengths = [11], strides = array<i64: 2>, dilations = array<i64: 1>} : (tensor<5x3xf32>) -> tensor<11xf32>
  %z = "ow.slice"(%y) {starts = [1], steps = array<i64: 1>, shape = [9]} : (tensor<11xf32>) -> tensor<9xf32>
  return %z : tensor<9xf32>
}
