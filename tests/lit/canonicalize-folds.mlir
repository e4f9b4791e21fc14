// RUN: opt-tool %s --canonicalize --split-input-file | FileCheck %s

// CHECK-LABEL: func.func @a_call_is_inlined
// CHECK-SAME:  (%[[X:.+]]: tensor<2xf32>)
// CHECK-NEXT:  %[[Y:.+]] = "ow.exp"(%[[X]])
// CHECK-NEXT:  return %[[Y]]
func.func @a_call_is_inlined(%x: tensor<2xf32>) -> tensor<2xf32> {
  %y = "ow.call"() ({
    %e = "ow.exp"(%x) : (tensor<2xf32>) -> tensor<2xf32>
    "ow.yield"(%e) : (tensor<2xf32>) -> ()
  }) {callee = "inner"} : () -> tensor<2xf32>
  return %y : tensor<2xf32>
}

// -----

// CHECK-LABEL: func.func @a_false_condition_takes_the_second_branch
// CHECK-NEXT:  %[[Y:.+]] = "ow.tanh"
// CHECK-NEXT:  return %[[Y]]
func.func @a_false_condition_takes_the_second_branch(%x: tensor<2xf32>) -> tensor<2xf32> {
  %no = "ow.constant"() {value = dense<false> : tensor<i1>} : () -> tensor<i1>
  %y = "ow.cond"(%no) ({
    %e = "ow.exp"(%x) : (tensor<2xf32>) -> tensor<2xf32>
    "ow.yield"(%e) : (tensor<2xf32>) -> ()
  }, {
    %t = "ow.tanh"(%x) : (tensor<2xf32>) -> tensor<2xf32>
    "ow.yield"(%t) : (tensor<2xf32>) -> ()
  }) : (tensor<i1>) -> tensor<2xf32>
  return %y : tensor<2xf32>
}

// -----

// Nor may the second branch, or the code after both, reuse the first one's value.
// CHECK-LABEL: func.func @an_unknown_condition_stays
// CHECK-NEXT:  "ow.cond"
// CHECK-NEXT:  "ow.exp"
// CHECK:       }, {
// CHECK-NEXT:  "ow.exp"
// CHECK:       }) :
// CHECK-NEXT:  "ow.exp"
func.func @an_unknown_condition_stays(%x: tensor<2xf32>, %p: tensor<i1>) -> (tensor<2xf32>, tensor<2xf32>) {
  %y = "ow.cond"(%p) ({
    %e = "ow.exp"(%x) : (tensor<2xf32>) -> tensor<2xf32>
    "ow.yield"(%e) : (tensor<2xf32>) -> ()
  }, {
    %e = "ow.exp"(%x) : (tensor<2xf32>) -> tensor<2xf32>
    %n = "ow.negate"(%e) : (tensor<2xf32>) -> tensor<2xf32>
    "ow.yield"(%n) : (tensor<2xf32>) -> ()
  }) : (tensor<i1>) -> tensor<2xf32>
  %z = "ow.exp"(%x) : (tensor<2xf32>) -> tensor<2xf32>
  return %y, %z : tensor<2xf32>, tensor<2xf32>
}

// -----

// CHECK-LABEL: func.func @each_view_has_one_spelling
// CHECK-NEXT:  "ow.permute"({{.+}}) {dims = array<i64: 0, 2, 1>}
// CHECK-NEXT:  "ow.reshape"({{.+}}) {shape = array<i64: 2, 3>}
// CHECK-NEXT:  "ow.reshape"({{.+}}) {shape = array<i64: 2, 1, 3, 1>}
// CHECK-NEXT:  "ow.reshape"({{.+}}) {shape = array<i64: 6>}
// CHECK-NEXT:  return
func.func @each_view_has_one_spelling(%x: tensor<2x1x3xf32>)
    -> (tensor<2x3x1xf32>, tensor<2x3xf32>, tensor<2x1x3x1xf32>, tensor<6xf32>) {
  %t = "ow.transpose"(%x) {axis_1 = 1, axis_2 = 2} : (tensor<2x1x3xf32>) -> tensor<2x3x1xf32>
  %s = "ow.squeeze"(%x) {axis = 1} : (tensor<2x1x3xf32>) -> tensor<2x3xf32>
  %u = "ow.unsqueeze"(%x) {axis = 3} : (tensor<2x1x3xf32>) -> tensor<2x1x3x1xf32>
  %f = "ow.flatten"(%x) : (tensor<2x1x3xf32>) -> tensor<6xf32>
  return %t, %s, %u, %f : tensor<2x3x1xf32>, tensor<2x3xf32>, tensor<2x1x3x1xf32>, tensor<6xf32>
}

// -----

// CHECK-LABEL: func.func @a_range_becomes_an_iota
// CHECK-NOT:   "ow.range"
// CHECK:       "ow.iota"
// CHECK-NOT:   "ow.range"
func.func @a_range_becomes_an_iota(%start: tensor<i64>, %step: tensor<i64>) -> tensor<4xi64> {
  %r = "ow.range"(%start, %step) {length = 4} : (tensor<i64>, tensor<i64>) -> tensor<4xi64>
  return %r : tensor<4xi64>
}

// -----

// CHECK-LABEL: func.func @ops_that_change_nothing_are_dropped
// CHECK-SAME:  (%[[X:.+]]: tensor<2x3xf32>)
// CHECK-NEXT:  return %[[X]]
func.func @ops_that_change_nothing_are_dropped(%x: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %a = "ow.reshape"(%x) {shape = array<i64: 2, 3>} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %b = "ow.broadcast_to"(%a) {shape = array<i64: 2, 3>} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %c = "ow.rebind"(%b) {shape = array<i64: 2, 3>} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %d = "ow.cast"(%c) {dtype = "f32"} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %e = "ow.transfer_to"(%d) {device = "cpu:0"} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %f = "ow.permute"(%e) {dims = array<i64: 0, 1>} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %g = "ow.slice"(%f) {shape = array<i64: 2, 3>, starts = array<i64: 0, 0>, steps = array<i64: 1, 1>} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %h = "ow.pad"(%g) {paddings = array<i64: 0, 0, 0, 0>} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %i = "ow.concat"(%h) {axis = 1} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  return %i : tensor<2x3xf32>
}

// -----

// Each of these gives the type that it was given, but other elements.
// CHECK-LABEL: func.func @an_unchanged_type_is_not_enough
// CHECK-NEXT:  "ow.permute"
// CHECK-NEXT:  "ow.slice"
// CHECK-NEXT:  "ow.cast"
// CHECK-NEXT:  "ow.cast"
func.func @an_unchanged_type_is_not_enough(%x: tensor<3x3xf32>) -> tensor<3x3xf32> {
  %turned = "ow.permute"(%x) {dims = array<i64: 1, 0>} : (tensor<3x3xf32>) -> tensor<3x3xf32>
  %flipped = "ow.slice"(%turned) {shape = array<i64: 3, 3>, starts = array<i64: 2, 0>, steps = array<i64: -1, 1>} : (tensor<3x3xf32>) -> tensor<3x3xf32>
  %narrow = "ow.cast"(%flipped) {dtype = "f16"} : (tensor<3x3xf32>) -> tensor<3x3xf16>
  %rounded = "ow.cast"(%narrow) {dtype = "f32"} : (tensor<3x3xf16>) -> tensor<3x3xf32>
  return %rounded : tensor<3x3xf32>
}

// -----

// CHECK-LABEL: func.func @the_last_of_two_like_views_is_enough
// CHECK-SAME:  (%[[X:.+]]: tensor<2x6xf32>)
// CHECK-NEXT:  %[[R:.+]] = "ow.reshape"(%[[X]]) {shape = array<i64: 12>}
// CHECK-NEXT:  %[[B:.+]] = "ow.broadcast_to"(%[[R]]) {shape = array<i64: 7, 5, 12>}
// CHECK-NEXT:  return %[[B]]
func.func @the_last_of_two_like_views_is_enough(%x: tensor<2x6xf32>) -> tensor<7x5x12xf32> {
  %a = "ow.reshape"(%x) {shape = array<i64: 3, 4>} : (tensor<2x6xf32>) -> tensor<3x4xf32>
  %b = "ow.reshape"(%a) {shape = array<i64: 12>} : (tensor<3x4xf32>) -> tensor<12xf32>
  %c = "ow.broadcast_to"(%b) {shape = array<i64: 5, 12>} : (tensor<12xf32>) -> tensor<5x12xf32>
  %d = "ow.broadcast_to"(%c) {shape = array<i64: 7, 5, 12>} : (tensor<5x12xf32>) -> tensor<7x5x12xf32>
  return %d : tensor<7x5x12xf32>
}

// -----

// The first reshape fails at run time unless n is 6.
// CHECK-LABEL: func.func @a_checked_reshape_is_not_skipped
// CHECK-NEXT:  "ow.reshape"({{.+}}) {shape = array<i64: 2, 3>}
func.func @a_checked_reshape_is_not_skipped(%x: tensor<?xf32, ["n"]>) -> tensor<3x2xf32> {
  %a = "ow.reshape"(%x) {shape = array<i64: 2, 3>} : (tensor<?xf32, ["n"]>) -> tensor<2x3xf32>
  %b = "ow.reshape"(%a) {shape = array<i64: 3, 2>} : (tensor<2x3xf32>) -> tensor<3x2xf32>
  return %b : tensor<3x2xf32>
}

// -----

// These two permutations do not commute, so composing them backwards fails here.
// CHECK-LABEL: func.func @two_permutes_become_one
// CHECK-SAME:  (%[[X:.+]]: tensor<2x3x4xf32>)
// CHECK-NEXT:  %[[Y:.+]] = "ow.permute"(%[[X]]) {dims = array<i64: 1, 0, 2>}
// CHECK-NEXT:  return %[[Y]]
func.func @two_permutes_become_one(%x: tensor<2x3x4xf32>) -> tensor<3x2x4xf32> {
  %a = "ow.permute"(%x) {dims = array<i64: 1, 2, 0>} : (tensor<2x3x4xf32>) -> tensor<3x4x2xf32>
  %b = "ow.permute"(%a) {dims = array<i64: 0, 2, 1>} : (tensor<3x4x2xf32>) -> tensor<3x2x4xf32>
  return %b : tensor<3x2x4xf32>
}

// -----

// CHECK-LABEL: func.func @a_factor_of_one_is_dropped
// CHECK-SAME:  (%[[X:.+]]: tensor<2xf32>)
// CHECK-NEXT:  return %[[X]]
func.func @a_factor_of_one_is_dropped(%x: tensor<2xf32>) -> tensor<2xf32> {
  %one = "ow.constant"() {value = dense<1.0> : tensor<f32>} : () -> tensor<f32>
  %ones = "ow.broadcast_to"(%one) {shape = array<i64: 2>} : (tensor<f32>) -> tensor<2xf32>
  %a = "ow.mul"(%x, %ones) : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
  %b = "ow.mul"(%ones, %a) : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
  %c = "ow.div"(%b, %ones) : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
  return %c : tensor<2xf32>
}

// -----

// CHECK-LABEL: func.func @a_reciprocal_stays
// CHECK:       %[[Y:.+]] = "ow.div"
// CHECK-NEXT:  return %[[Y]]
func.func @a_reciprocal_stays(%x: tensor<f32>) -> tensor<f32> {
  %one = "ow.constant"() {value = dense<1.0> : tensor<f32>} : () -> tensor<f32>
  %y = "ow.div"(%one, %x) : (tensor<f32>, tensor<f32>) -> tensor<f32>
  return %y : tensor<f32>
}

// -----

// NaN * 0 is NaN, -0.0 + 0 is 0, and log(exp(100)) is infinite in f32.
// CHECK-LABEL: func.func @identities_of_the_reals_are_not_used
// CHECK:       "ow.mul"
// CHECK-NEXT:  "ow.add"
// CHECK-NEXT:  "ow.exp"
// CHECK-NEXT:  "ow.log"
func.func @identities_of_the_reals_are_not_used(%x: tensor<f32>) -> (tensor<f32>, tensor<f32>, tensor<f32>) {
  %zero = "ow.constant"() {value = dense<0.0> : tensor<f32>} : () -> tensor<f32>
  %product = "ow.mul"(%x, %zero) : (tensor<f32>, tensor<f32>) -> tensor<f32>
  %sum = "ow.add"(%x, %zero) : (tensor<f32>, tensor<f32>) -> tensor<f32>
  %e = "ow.exp"(%x) : (tensor<f32>) -> tensor<f32>
  %l = "ow.log"(%e) : (tensor<f32>) -> tensor<f32>
  return %product, %sum, %l : tensor<f32>, tensor<f32>, tensor<f32>
}

// -----

// CHECK-LABEL: func.func @two_negations_cancel
// CHECK-SAME:  (%[[X:.+]]: tensor<2xf32>, %[[P:.+]]: tensor<3xi1>)
// CHECK-NEXT:  return %[[X]], %[[P]]
func.func @two_negations_cancel(%x: tensor<2xf32>, %p: tensor<3xi1>) -> (tensor<2xf32>, tensor<3xi1>) {
  %a = "ow.negate"(%x) : (tensor<2xf32>) -> tensor<2xf32>
  %b = "ow.negate"(%a) : (tensor<2xf32>) -> tensor<2xf32>
  %c = "ow.logical_not"(%p) : (tensor<3xi1>) -> tensor<3xi1>
  %d = "ow.logical_not"(%c) : (tensor<3xi1>) -> tensor<3xi1>
  return %b, %d : tensor<2xf32>, tensor<3xi1>
}

// -----

// CHECK-LABEL: func.func @a_contraction_absorbs_a_permute_through_a_cast
// CHECK-SAME:  (%[[X:.+]]: tensor<2x3xf32>, %[[W:.+]]: tensor<4x3xf16>)
// CHECK-NEXT:  %[[WIDE:.+]] = "ow.cast"(%[[W]])
// CHECK-NEXT:  %[[Y:.+]] = "ow.contract"(%[[X]], %[[WIDE]]) {subscripts = "mk,nk->mn"}
// CHECK-NEXT:  return %[[Y]]
func.func @a_contraction_absorbs_a_permute_through_a_cast(%x: tensor<2x3xf32>, %w: tensor<4x3xf16>) -> tensor<2x4xf32> {
  %t = "ow.permute"(%w) {dims = array<i64: 1, 0>} : (tensor<4x3xf16>) -> tensor<3x4xf16>
  %wide = "ow.cast"(%t) {dtype = "f32"} : (tensor<3x4xf16>) -> tensor<3x4xf32>
  %y = "ow.contract"(%x, %wide) {subscripts = "mk,kn->mn"} : (tensor<2x3xf32>, tensor<3x4xf32>) -> tensor<2x4xf32>
  return %y : tensor<2x4xf32>
}

// -----

// This permutation is not its own inverse, so applying it backwards fails here.
// CHECK-LABEL: func.func @absorbing_a_rotation_rotates_the_letters
// CHECK-NEXT:  "ow.contract"({{.+}}) {subscripts = "kbm,kn->bmn"}
func.func @absorbing_a_rotation_rotates_the_letters(%x: tensor<4x2x3xf32>, %w: tensor<4x5xf32>) -> tensor<2x3x5xf32> {
  %t = "ow.permute"(%x) {dims = array<i64: 1, 2, 0>} : (tensor<4x2x3xf32>) -> tensor<2x3x4xf32>
  %y = "ow.contract"(%t, %w) {subscripts = "bmk,kn->bmn"} : (tensor<2x3x4xf32>, tensor<4x5xf32>) -> tensor<2x3x5xf32>
  return %y : tensor<2x3x5xf32>
}

// -----

// CHECK-LABEL: func.func @equal_ops_merge_and_dead_ones_go
// CHECK-NEXT:  %[[E:.+]] = "ow.exp"
// CHECK-NEXT:  return %[[E]], %[[E]]
func.func @equal_ops_merge_and_dead_ones_go(%x: tensor<2xf32>) -> (tensor<2xf32>, tensor<2xf32>) {
  %a = "ow.exp"(%x) : (tensor<2xf32>) -> tensor<2xf32>
  %dead = "ow.tanh"(%x) : (tensor<2xf32>) -> tensor<2xf32>
  %b = "ow.exp"(%x) : (tensor<2xf32>) -> tensor<2xf32>
  return %a, %b : tensor<2xf32>, tensor<2xf32>
}

// -----

// CHECK-LABEL: func.func @a_function_of_other_ops_is_left_alone
// CHECK-NEXT:  arith.addi
// CHECK-NEXT:  arith.muli
func.func @a_function_of_other_ops_is_left_alone(%x: i32) -> i32 {
  %dead = arith.addi %x, %x : i32
  %y = arith.muli %x, %x : i32
  return %y : i32
}
