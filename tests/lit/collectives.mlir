// RUN: opt-tool %s --canonicalize --fuse --split-input-file | FileCheck %s
// RUN: opt-tool %s --autodiff --split-input-file | FileCheck %s --check-prefix=VJP
// RUN: opt-tool %s --fuse --to-linalg --to-vector --split-input-file | FileCheck %s --check-prefix=HOST

// Another rank may use what this one does not, so nothing merges or removes a collective.
// CHECK-LABEL: func.func @collectives_stay_and_keep_their_order
// CHECK-NEXT:  "ow.collective"({{.+}}kind = "allreduce"
// CHECK-NEXT:  "ow.collective"({{.+}}kind = "broadcast"
// CHECK-NEXT:  %[[Y:.+]] = "ow.collective"({{.+}}kind = "allreduce"
// CHECK-NEXT:  return %[[Y]]
// HOST-LABEL:  func.func @entry_collectives_stay_and_keep_their_order
// HOST-COUNT-3: call @opweave_collective
func.func @collectives_stay_and_keep_their_order(%x: tensor<3xf32>) -> tensor<3xf32> {
  %a = "ow.collective"(%x) {kind = "allreduce", ranks = 2} : (tensor<3xf32>) -> tensor<3xf32>
  %b = "ow.collective"(%x) {kind = "broadcast", ranks = 2} : (tensor<3xf32>) -> tensor<3xf32>
  %c = "ow.collective"(%x) {kind = "allreduce", ranks = 2} : (tensor<3xf32>) -> tensor<3xf32>
  return %c : tensor<3xf32>
}

// -----

// CHECK-LABEL: func.func @a_collective_of_a_weight_runs_in_every_call
// CHECK-SAME:  (%[[W:.+]]: tensor<3xf32> {ow.weight = "w"})
// CHECK-NEXT:  "ow.collective"(%[[W]])
func.func @a_collective_of_a_weight_runs_in_every_call(%w: tensor<3xf32> {ow.weight = "w"}) -> tensor<3xf32> {
  %y = "ow.collective"(%w) {kind = "allreduce", ranks = 2} : (tensor<3xf32>) -> tensor<3xf32>
  return %y : tensor<3xf32>
}

// -----

// VJP-LABEL: func.func @a_gather_transposes_to_a_scatter_of_sums_vjp
// VJP-SAME:  %[[G:[^:]+]]: tensor<4x3xf32>)
// VJP:       "ow.collective"(%[[G]]) {kind = "reducescatter", ranks = 4 : i64} : (tensor<4x3xf32>) -> tensor<3xf32>
func.func @a_gather_transposes_to_a_scatter_of_sums(%x: tensor<3xf32>) -> tensor<4x3xf32> {
  %y = "ow.collective"(%x) {kind = "allgather", ranks = 4} : (tensor<3xf32>) -> tensor<4x3xf32>
  return %y : tensor<4x3xf32>
}

// -----

!second = tensor<3xf32, {device = "cpu:1", dims = []}>

// CHECK-LABEL: func.func @cpus_share_memory_so_a_sum_among_them_is_one_kernel
// CHECK-NEXT:  "ow.fusion"
// CHECK-NOT:   {{ow.fusion|ow.move}}
// CHECK:       return
func.func @cpus_share_memory_so_a_sum_among_them_is_one_kernel(%a: tensor<3xf32>, %b: !second) -> (tensor<3xf32>, !second) {
  %y:2 = "ow.allreduce"(%a, %b) : (tensor<3xf32>, !second) -> (tensor<3xf32>, !second)
  return %y#0, %y#1 : tensor<3xf32>, !second
}
