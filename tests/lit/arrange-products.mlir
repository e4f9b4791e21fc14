// RUN: opt-tool %s --arrange-products --split-input-file | FileCheck %s

// CHECK-LABEL: func.func @with_nothing_to_sum_it_is_a_multiplication
// CHECK-NOT:   "ow.contract"
// CHECK:       "ow.mul"
func.func @with_nothing_to_sum_it_is_a_multiplication(%a: tensor<5x1xf32>, %b: tensor<1x7xf32>) -> tensor<5x7xf32> {
  %y = "ow.contract"(%a, %b) {subscripts = "mk,kn->mn"} : (tensor<5x1xf32>, tensor<1x7xf32>) -> tensor<5x7xf32>
  return %y : tensor<5x7xf32>
}

// -----

// CHECK-LABEL: func.func @bytes_stay_bytes
// CHECK-NEXT:  "ow.contract"{{.*}}(tensor<5x12xi8>, tensor<12x7xi8>) -> tensor<5x7xi32>
func.func @bytes_stay_bytes(%a: tensor<5x12xi8>, %b: tensor<12x7xi8>) -> tensor<5x7xi32> {
  %p = "ow.cast"(%a) {dtype = "i32"} : (tensor<5x12xi8>) -> tensor<5x12xi32>
  %q = "ow.cast"(%b) {dtype = "i32"} : (tensor<12x7xi8>) -> tensor<12x7xi32>
  %y = "ow.contract"(%p, %q) {subscripts = "mk,kn->mn"} : (tensor<5x12xi32>, tensor<12x7xi32>) -> tensor<5x7xi32>
  return %y : tensor<5x7xi32>
}

// -----

// CHECK-LABEL: func.func @bytes_times_wider_integers_are_widened
// CHECK:       "ow.contract"{{.*}}(tensor<5x12xi32>, tensor<12x7xi32>)
func.func @bytes_times_wider_integers_are_widened(%a: tensor<5x12xi8>, %b: tensor<12x7xi16>) -> tensor<5x7xi32> {
  %p = "ow.cast"(%a) {dtype = "i32"} : (tensor<5x12xi8>) -> tensor<5x12xi32>
  %q = "ow.cast"(%b) {dtype = "i32"} : (tensor<12x7xi16>) -> tensor<12x7xi32>
  %y = "ow.contract"(%p, %q) {subscripts = "mk,kn->mn"} : (tensor<5x12xi32>, tensor<12x7xi32>) -> tensor<5x7xi32>
  return %y : tensor<5x7xi32>
}

// -----

// CHECK-LABEL: func.func @a_long_sum_with_few_results_is_made_in_parts
// CHECK:       "ow.contract"{{.*}}(tensor<3x16x1250xf32>, tensor<16x1250x5xf32>) -> tensor<16x3x5xf32>
// CHECK:       "ow.contract"{{.*}}(tensor<3x7xf32>, tensor<7x5xf32>)
func.func @a_long_sum_with_few_results_is_made_in_parts(%a: tensor<3x20007xf32>, %b: tensor<20007x5xf32>) -> tensor<3x5xf32> {
  %y = "ow.contract"(%a, %b) {subscripts = "mk,kn->mn"} : (tensor<3x20007xf32>, tensor<20007x5xf32>) -> tensor<3x5xf32>
  return %y : tensor<3x5xf32>
}

// -----

// CHECK-LABEL: func.func @a_batch_gives_enough_tasks_already
// CHECK-NEXT:  %[[Y:.+]] = "ow.contract"
// CHECK-NEXT:  return %[[Y]]
func.func @a_batch_gives_enough_tasks_already(%a: tensor<9x20007xf32>, %b: tensor<9x20007xf32>) -> tensor<9xf32> {
  %y = "ow.contract"(%a, %b) {subscripts = "bk,bk->b"} : (tensor<9x20007xf32>, tensor<9x20007xf32>) -> tensor<9xf32>
  return %y : tensor<9xf32>
}

// -----

// CHECK-LABEL: func.func @a_depthwise_filter_gets_its_channels_last
// CHECK-NEXT:  "ow.permute"{{.*}} -> tensor<9x24xf32>
// CHECK-NEXT:  %[[COPY:.+]] = "ow.barrier"
// CHECK-NEXT:  "ow.contract"(%arg0, %[[COPY]]) {subscripts = "prg,rg->pg"}
func.func @a_depthwise_filter_gets_its_channels_last(%a: tensor<50x9x24xf32>, %b: tensor<24x9xf32>) -> tensor<50x24xf32> {
  %y = "ow.contract"(%a, %b) {subscripts = "prg,gr->pg"} : (tensor<50x9x24xf32>, tensor<24x9xf32>) -> tensor<50x24xf32>
  return %y : tensor<50x24xf32>
}

// -----

// CHECK-LABEL: func.func @one_that_is_read_a_few_times_is_not_copied
// CHECK-NEXT:  %[[Y:.+]] = "ow.contract"
// CHECK-NEXT:  return %[[Y]]
func.func @one_that_is_read_a_few_times_is_not_copied(%a: tensor<2x9x24xf32>, %b: tensor<24x9xf32>) -> tensor<2x24xf32> {
  %y = "ow.contract"(%a, %b) {subscripts = "prg,gr->pg"} : (tensor<2x9x24xf32>, tensor<24x9xf32>) -> tensor<2x24xf32>
  return %y : tensor<2x24xf32>
}

// -----

// CHECK-LABEL: func.func @a_large_transposed_operand_is_turned_once
// CHECK-NEXT:  "ow.permute"{{.*}} -> tensor<700x2048xf32>
// CHECK:       "ow.contract"{{.*}}subscripts = "mk,kn->mn"
func.func @a_large_transposed_operand_is_turned_once(%a: tensor<2048x700xf32>, %b: tensor<2048x512xf32>) -> tensor<700x512xf32> {
  %y = "ow.contract"(%a, %b) {subscripts = "km,kn->mn"} : (tensor<2048x700xf32>, tensor<2048x512xf32>) -> tensor<700x512xf32>
  return %y : tensor<700x512xf32>
}

// -----

// CHECK-LABEL: func.func @one_that_few_columns_read_is_not
// CHECK-NEXT:  %[[Y:.+]] = "ow.contract"
// CHECK-NEXT:  return %[[Y]]
func.func @one_that_few_columns_read_is_not(%a: tensor<2048x700xf32>, %b: tensor<2048x64xf32>) -> tensor<700x64xf32> {
  %y = "ow.contract"(%a, %b) {subscripts = "km,kn->mn"} : (tensor<2048x700xf32>, tensor<2048x64xf32>) -> tensor<700x64xf32>
  return %y : tensor<700x64xf32>
}

// -----

// CHECK-LABEL: func.func @the_lanes_of_a_narrow_result_go_along_its_wide_axis
// CHECK-NEXT:  %[[Y:.+]] = "ow.contract"{{.*}}subscripts = "km,kn->nm"
// CHECK-NEXT:  "ow.permute"(%[[Y]])
func.func @the_lanes_of_a_narrow_result_go_along_its_wide_axis(%a: tensor<100x96xf32>, %b: tensor<100x8xf32>) -> tensor<96x8xf32> {
  %y = "ow.contract"(%a, %b) {subscripts = "km,kn->mn"} : (tensor<100x96xf32>, tensor<100x8xf32>) -> tensor<96x8xf32>
  return %y : tensor<96x8xf32>
}

// -----

// CHECK-LABEL: func.func @of_two_orders_of_the_summed_axes_the_larger_operands_wins
// CHECK-SAME:  (%[[A:.+]]: tensor<5x40x9xf32>, %[[B:.+]]: tensor<70x9x40xf32>)
// CHECK:       "ow.permute"(%[[A]]) {dims = array<i64: 0, 2, 1>}
// CHECK:       "ow.contract"{{.*}}(tensor<5x360xf32>, tensor<70x360xf32>)
func.func @of_two_orders_of_the_summed_axes_the_larger_operands_wins(%a: tensor<5x40x9xf32>, %b: tensor<70x9x40xf32>) -> tensor<5x70xf32> {
  %y = "ow.contract"(%a, %b) {subscripts = "mcr,nrc->mn"} : (tensor<5x40x9xf32>, tensor<70x9x40xf32>) -> tensor<5x70xf32>
  return %y : tensor<5x70xf32>
}
