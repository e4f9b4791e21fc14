// RUN: opt-tool %s --pack-before-loops --split-input-file | FileCheck %s

// CHECK-LABEL: func.func @a_matrix_that_every_trip_reads_is_packed_first
// CHECK:       "ow.barrier"{{.*}} -> tensor<2x128x64xf32>
// CHECK:       "ow.while_loop"
func.func @a_matrix_that_every_trip_reads_is_packed_first(%x: tensor<3x128xf32>, %w: tensor<128x128xf32>, %go: tensor<i1>) -> tensor<3x128xf32> {
  %y = "ow.while_loop"(%x) ({
  ^bb0(%h: tensor<3x128xf32>):
    "ow.yield"(%go) : (tensor<i1>) -> ()
  }, {
  ^bb0(%h: tensor<3x128xf32>):
    %next = "ow.contract"(%h, %w) {subscripts = "mk,kn->mn"} : (tensor<3x128xf32>, tensor<128x128xf32>) -> tensor<3x128xf32>
    "ow.yield"(%next) : (tensor<3x128xf32>) -> ()
  }) : (tensor<3x128xf32>) -> tensor<3x128xf32>
  return %y : tensor<3x128xf32>
}

// -----

// CHECK-LABEL: func.func @a_weight_is_left_for_prepare_weights
// CHECK-NEXT:  "ow.while_loop"
func.func @a_weight_is_left_for_prepare_weights(%x: tensor<3x128xf32>, %go: tensor<i1>, %w: tensor<128x128xf32> {ow.weight = "w"}) -> tensor<3x128xf32> {
  %y = "ow.while_loop"(%x) ({
  ^bb0(%h: tensor<3x128xf32>):
    "ow.yield"(%go) : (tensor<i1>) -> ()
  }, {
  ^bb0(%h: tensor<3x128xf32>):
    %next = "ow.contract"(%h, %w) {subscripts = "mk,kn->mn"} : (tensor<3x128xf32>, tensor<128x128xf32>) -> tensor<3x128xf32>
    "ow.yield"(%next) : (tensor<3x128xf32>) -> ()
  }) : (tensor<3x128xf32>) -> tensor<3x128xf32>
  return %y : tensor<3x128xf32>
}
