//! Between NumPy's arrays and tensors.

use std::ffi::c_int;
use std::ptr;

use flowstone::{Bytes, DType, Result, Shape, Tensor, bf16};
use numpy::npyffi::{
    self, _PyArray_GET_ITEM_DATA as array_fields, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API,
};
use numpy::prelude::*;
use numpy::{PyArray1, PyArrayDescr, PyArrayDyn, PyUntypedArray};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyFloat, PyInt};

use crate::errors::{Failure, Outcome};

/// Up to this size, copying is cheaper than sharing.
const SMALL_BYTES: usize = 256;

/// A tensor that Python holds without seeing into: a handle, a variant, or an array's memory.
#[pyclass(frozen, module = "flowstone._native")]
pub(crate) struct Opaque(Tensor);

/// The type of the arrays that stand for tensors of `dtype`.
fn array_type(dtype: DType) -> DType {
    if dtype == DType::BF16 { DType::F32 } else { dtype.storage() }
}

fn descriptor(py: Python<'_>, dtype: DType) -> PyResult<&Bound<'_, PyArrayDescr>> {
    static KNOWN: [PyOnceLock<Py<PyArrayDescr>>; 32] = [const { PyOnceLock::new() }; 32];
    let name = if dtype.is_pod() { array_type(dtype).name() } else { "object" };
    let known = KNOWN[dtype as usize]
        .get_or_try_init(py, || PyArrayDescr::new(py, name).map(Bound::unbind));
    Ok(known?.bind(py))
}

/// `value` as a tensor of `dtype`, which may share an array's memory. `name` is for messages.
pub(crate) fn to_tensor(value: &Bound<'_, PyAny>, dtype: DType, name: &str) -> Outcome<Tensor> {
    let py = value.py();
    if let Some(tensor) = without_numpy(value, dtype) {
        return Ok(tensor);
    }
    let wanted = descriptor(py, dtype)?;
    let fits = |array: &&Bound<'_, PyUntypedArray>| {
        dtype.is_pod() && array.is_c_contiguous() && array.dtype().is_equiv_to(wanted)
    };
    if let Some(array) = value.cast_exact::<PyUntypedArray>().ok().filter(fits) {
        return Ok(from_numbers(array, dtype)?);
    }
    if !dtype.is_pod() && dtype != DType::String {
        let message = format!("'{name}' is a {dtype} tensor, and takes only one that a run gave");
        return Err(Failure::Argument(flowstone::Error::new(
            flowstone::Code::InvalidArgument,
            message,
        )));
    }
    static CONVERT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let array =
        CONVERT.import(py, "flowstone._convert", "to_array")?.call1((value, wanted, name))?;
    if dtype != DType::String {
        return Ok(from_numbers(array.cast().map_err(PyErr::from)?, dtype)?);
    }
    let array = array.cast::<PyArrayDyn<Py<PyAny>>>().map_err(PyErr::from)?;
    let items = array.to_vec().map_err(PyErr::from)?;
    let texts = items.iter().map(|item| Ok(item.cast_bound::<PyBytes>(py)?.as_bytes()));
    Ok(Tensor::strings(array.shape(), texts.collect::<PyResult<Vec<_>>>()?)?)
}

/// The values that need no array on the way.
fn without_numpy(value: &Bound<'_, PyAny>, dtype: DType) -> Option<Tensor> {
    let float = || value.cast_exact::<PyFloat>().ok().map(|float| float.value());
    let integer = || value.cast_exact::<PyInt>().ok()?.extract::<i64>().ok();
    match dtype {
        DType::F32 => float().map(|float| Tensor::scalar(float as f32)),
        DType::F64 => float().map(Tensor::scalar),
        DType::I32 => i32::try_from(integer()?).ok().map(Tensor::scalar),
        DType::I64 => integer().map(Tensor::scalar),
        DType::Resource | DType::Variant => {
            Some(value.cast_exact::<Opaque>().ok()?.get().0.clone())
        }
        _ => None,
    }
}

/// `array` must be C-contiguous, and of the [`array_type`] of `dtype`.
fn from_numbers(array: &Bound<'_, PyUntypedArray>, dtype: DType) -> Result<Tensor> {
    let (shape, size) = (Shape::from(array.shape()), array.len() * array_type(dtype).size());
    // SAFETY: such an array has `size` bytes, which live as long as it does. Like any function
    // that releases the GIL, a run relies on its caller not to write them meanwhile.
    unsafe {
        let data = (*array_fields(array.as_array_ptr())).data.cast::<u8>();
        let bytes = if size == 0 { &[] } else { std::slice::from_raw_parts(data, size) };
        if dtype == DType::BF16 {
            let wide = Tensor::from_bytes(DType::F32, &shape, bytes)?;
            Tensor::from_slice(
                shape,
                &Vec::from_iter(wide.as_slice()?.iter().copied().map(bf16::from_f32)),
            )
        } else if size <= SMALL_BYTES {
            Tensor::from_bytes(dtype, shape, bytes)
        } else {
            Tensor::from_foreign(dtype, shape, data, size, Box::new(array.clone().unbind()))
        }
    }
}

/// Makes a result ready for [`to_python`]. It may copy, so it is called without the GIL.
pub(crate) fn exportable(tensor: Tensor) -> Result<Tensor> {
    match tensor.dtype() {
        DType::BF16 => {
            let wide =
                Vec::from_iter(tensor.as_slice::<bf16>()?.iter().map(|value| value.to_f32()));
            Tensor::from_slice(tensor.shape(), &wide)
        }
        dtype if dtype.is_pod() && tensor.byte_size() > SMALL_BYTES => tensor.into_unique(),
        _ => Ok(tensor),
    }
}

/// An [`exportable`] tensor as a writable array, or with `scalars`, as a scalar if its rank is 0.
pub(crate) fn to_python(
    py: Python<'_>,
    tensor: Tensor,
    scalars: bool,
) -> Outcome<Bound<'_, PyAny>> {
    let array = match tensor.dtype() {
        DType::String => {
            let items = tensor
                .as_slice::<Bytes>()?
                .iter()
                .map(|text| PyBytes::new(py, text).into_any().unbind());
            PyArray1::from_iter(py, items).call_method1("reshape", (&tensor.shape()[..],))?
        }
        dtype if dtype.is_pod() => to_numbers(py, tensor)?,
        _ => return Ok(Bound::new(py, Opaque(tensor))?.into_any()),
    };
    if !scalars {
        return Ok(array);
    }
    // SAFETY: `PyArray_Return` takes over a reference to an array, and gives a new reference.
    Ok(unsafe {
        Bound::from_owned_ptr_or_err(py, PY_ARRAY_API.PyArray_Return(py, array.into_ptr().cast()))
    }?)
}

fn to_numbers(py: Python<'_>, tensor: Tensor) -> Outcome<Bound<'_, PyAny>> {
    let (bytes, shape) = (tensor.bytes()?, tensor.shape());
    let shares = bytes.len() > SMALL_BYTES && tensor.is_unique();
    let (data, flags) =
        if shares { (bytes.as_ptr(), NPY_ARRAY_WRITEABLE) } else { (ptr::null(), 0) };
    // SAFETY: the descriptor and the shape describe `bytes`. A shared buffer is on the heap and
    // has no other user, and the array's base keeps it alive. Both calls take over a reference.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            descriptor(py, tensor.dtype())?.clone().into_dtype_ptr(),
            shape.rank() as c_int,
            shape.as_ptr().cast_mut().cast(),
            ptr::null_mut(),
            data.cast_mut().cast(),
            flags,
            ptr::null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        let raw = array.as_ptr().cast::<npyffi::PyArrayObject>();
        if !shares {
            (*array_fields(raw))
                .data
                .cast::<u8>()
                .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        } else if PY_ARRAY_API.PyArray_SetBaseObject(
            py,
            raw,
            Bound::new(py, Opaque(tensor))?.into_ptr(),
        ) != 0
        {
            return Err(PyErr::fetch(py).into());
        }
        Ok(array)
    }
}
