// Upstream's passes know of buffers only through the effects that the ops declare.
// RUN: opt-tool %s --pass-pipeline='builtin.module(func.func(cse,canonicalize))' --split-input-file | FileCheck %s
// RUN: opt-tool %s --canonicalize --split-input-file | FileCheck %s

// CHECK-LABEL: func.func @loads_around_a_store_stay_apart
// CHECK-NEXT:  %[[BEFORE:.+]] = "ow.buffer_load"
// CHECK-NEXT:  "ow.buffer_store"
// CHECK-NEXT:  %[[AFTER:.+]] = "ow.buffer_load"
// CHECK-NEXT:  return %[[BEFORE]], %[[AFTER]]
func.func @loads_around_a_store_stay_apart(%b: !ow.buffer<tensor<3xf32>>, %x: tensor<3xf32>) -> (tensor<3xf32>, tensor<3xf32>) {
  %before = "ow.buffer_load"(%b) : (!ow.buffer<tensor<3xf32>>) -> tensor<3xf32>
  "ow.buffer_store"(%b, %x) : (!ow.buffer<tensor<3xf32>>, tensor<3xf32>) -> ()
  %after = "ow.buffer_load"(%b) : (!ow.buffer<tensor<3xf32>>) -> tensor<3xf32>
  return %before, %after : tensor<3xf32>, tensor<3xf32>
}

// -----

// CHECK-LABEL: func.func @a_branch_that_only_stores_is_not_dead
// CHECK-NEXT:  "ow.cond"
// CHECK-NEXT:  "ow.buffer_store"
func.func @a_branch_that_only_stores_is_not_dead(%b: !ow.buffer<tensor<3xf32>>, %x: tensor<3xf32>, %p: tensor<i1>) {
  "ow.cond"(%p) ({
    "ow.buffer_store"(%b, %x) : (!ow.buffer<tensor<3xf32>>, tensor<3xf32>) -> ()
    "ow.yield"() : () -> ()
  }, {
    "ow.yield"() : () -> ()
  }) : (tensor<i1>) -> ()
  return
}

// -----

// CHECK-LABEL: func.func @two_new_buffers_stay_two
// CHECK-NEXT:  "ow.buffer_create"
// CHECK-NEXT:  "ow.buffer_create"
func.func @two_new_buffers_stay_two(%x: tensor<3xf32>) -> (tensor<3xf32>, tensor<3xf32>) {
  %a = "ow.buffer_create"() {type = !ow.buffer<tensor<3xf32>>} : () -> !ow.buffer<tensor<3xf32>>
  %b = "ow.buffer_create"() {type = !ow.buffer<tensor<3xf32>>} : () -> !ow.buffer<tensor<3xf32>>
  "ow.buffer_store"(%a, %x) : (!ow.buffer<tensor<3xf32>>, tensor<3xf32>) -> ()
  %stored = "ow.buffer_load"(%a) : (!ow.buffer<tensor<3xf32>>) -> tensor<3xf32>
  %zeros = "ow.buffer_load"(%b) : (!ow.buffer<tensor<3xf32>>) -> tensor<3xf32>
  return %stored, %zeros : tensor<3xf32>, tensor<3xf32>
}

// -----

// CHECK-LABEL: func.func @pure_ops_merge_and_an_unused_load_goes
// CHECK-NEXT:  %[[E:.+]] = "ow.exp"
// CHECK-NEXT:  return %[[E]], %[[E]]
func.func @pure_ops_merge_and_an_unused_load_goes(%b: !ow.buffer<tensor<3xf32>>, %x: tensor<3xf32>) -> (tensor<3xf32>, tensor<3xf32>) {
  %first = "ow.exp"(%x) : (tensor<3xf32>) -> tensor<3xf32>
  %unused = "ow.buffer_load"(%b) : (!ow.buffer<tensor<3xf32>>) -> tensor<3xf32>
  %second = "ow.exp"(%x) : (tensor<3xf32>) -> tensor<3xf32>
  return %first, %second : tensor<3xf32>, tensor<3xf32>
}
