"""Every op of `max.graph.ops` is here under MAX's signature, and is run by some test."""

import inspect

import numpy as np
import pytest
from table import CASES

from opweave import dsl
from opweave.dsl import DeviceRef, ops
from opweave.errors import DeviceError

SIGNATURES = """
abs(x) acos(x) add(lhs,rhs) allgather(inputs,signal_buffers,axis) argmax(x,axis) argmin(x,axis)
argsort(x,ascending) as_interleaved_complex(x) assert_same_device(values,named_values) atanh(x)
avg_pool2d(input,kernel_size,stride,dilation,padding,ceil_mode,count_boundary)
band_part(x,num_lower,num_upper,exclude) broadcast_to(x,shape,out_dims) buffer_create(type)
buffer_load(x) buffer_store(destination,source) buffer_store_slice(destination,source,indices)
call(graph,args,prefix) cast(x,dtype) chunk(x,chunks,axis) concat(original_vals,axis)
cond(pred,out_types,then_fn,else_fn) constant(value,dtype,device) constant_external(name,type)
conv2d(x,filter,stride,dilation,padding,groups,bias,input_layout,filter_layout)
conv2d_transpose(x,filter,stride,dilation,padding,output_paddings,bias,input_layout,filter_layout)
conv3d(x,filter,stride,dilation,padding,groups,bias,input_layout,filter_layout) cos(x)
cumsum(x,axis,exclusive,reverse) custom(name,device,values,out_types,parameters)
dequantize(encoding,quantized) distributed_broadcast(input,signal_buffers) div(lhs,rhs)
equal(lhs,rhs) erf(x) exp(x) flatten(x,start_dim,end_dim) floor(x)
fold(input,output_size,kernel_size,stride,dilation,padding) gather(input,indices,axis)
gather_nd(input,indices,batch_dims) gelu(x,approximate) greater(lhs,rhs) greater_equal(lhs,rhs)
hann_window(window_length,device,periodic,dtype)
inplace_custom(name,device,values,out_types,parameters)
irfft(input_tensor,n,axis,normalization,input_is_complex,buffer_size_mb) is_inf(x) is_nan(x)
layer_norm(input,gamma,beta,epsilon) log(x) log1p(x) logical_and(lhs,rhs) logical_not(x)
logical_or(lhs,rhs) logical_xor(lhs,rhs) logsoftmax(value,axis)
masked_scatter(input,mask,updates,out_dim) matmul(lhs,rhs) max(x,y,axis)
max_pool2d(input,kernel_size,stride,dilation,padding,ceil_mode) mean(x,axis) min(x,y,axis)
mod(lhs,rhs) mul(lhs,rhs) negate(x) nonzero(x,out_dim) not_equal(lhs,rhs) outer(lhs,rhs)
pad(input,paddings,mode,value) permute(x,dims) pow(lhs,rhs) print(value,label)
qmatmul(encoding,config,lhs,rhs) range(start,stop,step,out_dim,dtype,device)
rebind(x,shape,message,layout) relu(x) repeat_interleave(x,repeats,axis,out_dim) reshape(x,shape)
resize(input,shape,interpolation) round(x) rsqrt(x) scatter(input,updates,indices,axis)
scatter_nd(input,updates,indices,batch_dims) shape_to_tensor(shape)
shard_and_stack(inputs,devices,axis) sigmoid(x) silu(x) sin(x) slice_tensor(x,indices)
softmax(value,axis) split(x,split_sizes,axis) sqrt(x) squeeze(x,axis) stack(values,axis)
sub(lhs,rhs) sum(x,axis) tanh(x) tile(x,repeats) top_k(input,k,axis) transfer_to(x,device)
transpose(x,axis_1,axis_2) trunc(x) unsqueeze(x,axis) where(condition,x,y)
while_loop(initial_values,predicate,body)
""".split()
PARAMETERS = {name: rest[:-1].split(",") for name, rest in (s.split("(") for s in SIGNATURES)}


def test_all_106_ops_take_maxs_parameters_in_its_order():
    assert len(PARAMETERS) == 106
    for name, expected in PARAMETERS.items():
        assert [*inspect.signature(getattr(ops, name)).parameters][: len(expected)] == expected, (
            name
        )


def test_the_op_table_has_a_case_for_each():
    assert PARAMETERS.keys() <= {case.op_name for case in CASES}


def test_the_ops_that_pytorch_lacks(capsys):
    dsl.register_kernel("max_ops.twice")(lambda at, x: 2 * x[at])

    @dsl.register_callback("max_ops.negate")
    def negate(buffer):
        buffer *= -1

    @dsl.graph
    def graph(x, buffer):
        ops.assert_same_device(x, buffer=buffer)
        with pytest.raises(DeviceError, match="cpu:0 and cpu:1"):
            ops.assert_same_device(x, other=x.to(DeviceRef.CPU(1)))
        ops.inplace_custom("max_ops.negate", x.device, [buffer])
        ops.print(buffer, label="negated")
        return ops.custom("max_ops.twice", x.device, [x], [x.type])[0]

    assert np.asarray(graph(np.array([1, 2]), dsl.Buffer(np.array([3, 4])))).tolist() == [2, 4]
    assert capsys.readouterr().out == "negated = [-3 -4]\n"
