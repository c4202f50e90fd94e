//! Each op's rule. A case is nodes separated by ` ; `, each with inputs after ` | `.
//!
//! An input is a constant, an earlier node's output (`$0`, `$1:1`), or a tensor to differentiate
//! for, with its shape: `x` is positive, `s` has both signs, `f` is float32 and `c` is complex.

use flowstone::{AttrValue, DType, Graph, Output, PartialShape, Result, Shape, Tensor};
use flowstone_runtime::case_table::{attribute, tensor};

use crate::{check, check_twice, numbers, with_parts};

type Check = fn(&Graph, &[Output], &[(Output, Tensor)]) -> Result<()>;

fn check_case(case: &str, check: Check) -> Result<()> {
    let (mut graph, mut nodes, mut xs) =
        (Graph::new(), Vec::<flowstone::NodeId>::new(), Vec::new());
    for node in case.split(" ; ") {
        let mut cells = node.split(" | ");
        let mut words = cells.next().unwrap().split(' ');
        let mut inputs = Vec::new();
        for cell in cells {
            let numbers_in = |text: &str| {
                Vec::from_iter(
                    text.split(['[', ',', ']', ':']).filter_map(|n| n.parse::<usize>().ok()),
                )
            };
            let (kind, sizes) = (cell.as_bytes()[0], numbers_in(&cell[1..]));
            inputs.push(match (kind, cell.contains(' ')) {
                (_, true) => graph.constant(tensor(cell))?,
                (b'$', _) => nodes[sizes[0]].output(sizes.get(1).copied().unwrap_or(0)),
                _ => {
                    let dtype = match kind {
                        b'f' => DType::F32,
                        b'c' => DType::Complex128,
                        _ => DType::F64,
                    };
                    let value = numbers(dtype, &Shape::from(sizes), xs.len())?;
                    let value =
                        with_parts(
                            &value,
                            |at, x| if kind == b's' && at % 2 == 1 { -x } else { x },
                        )?;
                    let x = graph.placeholder(
                        &format!("x{}", xs.len()),
                        dtype,
                        PartialShape::UNKNOWN,
                    )?;
                    xs.push((x, value));
                    x
                }
            });
        }
        let mut builder = graph.op(words.next().unwrap()).inputs(inputs);
        for (name, value) in words.filter_map(|word| word.split_once('=')) {
            let unknown = AttrValue::from([PartialShape::UNKNOWN]);
            builder = builder.attr(name, if value == "[?]" { unknown } else { attribute(value) });
        }
        nodes.push(builder.finish()?);
    }
    let last = nodes[nodes.len() - 1];
    // The later outputs of these only serve their gradients.
    let has_one_result = ["BatchNorm", "CTC"].iter().any(|op| graph[last].op().contains(op));
    let types = graph[last].output_types().iter().enumerate().take(if has_one_result {
        1
    } else {
        usize::MAX
    });
    let ys = types.filter(|(_, edge)| edge.dtype.is_float() || edge.dtype.is_complex());
    check(&graph, &Vec::from_iter(ys.map(|(index, _)| last.output(index))), &xs)
}

/// `{A,B}` in a line stands for a case with each.
#[track_caller]
fn check_table(check: Check, table: &str) {
    let mut cases: Vec<String> = table.lines().map(|line| line.trim().into()).collect();
    let mut failures = String::new();
    while let Some(case) = cases.pop() {
        if let Some((before, (choices, after))) =
            case.split_once('{').and_then(|(a, b)| Some((a, b.split_once('}')?)))
        {
            cases.extend(choices.split(',').map(|choice| format!("{before}{choice}{after}")));
        } else if let Some(Err(error)) = (!case.is_empty()).then(|| check_case(&case, check)) {
            failures += &format!("{case}\n    {error}\n");
        }
    }
    assert!(failures.is_empty(), "\n{failures}");
}

#[test]
fn elementwise() {
    check_table(check, "
        {Neg,Square,Reciprocal,Inv,Exp,Expm1,Sin,Cos,Tan,Asin,Acos,Atan,Sinh,Cosh,Tanh,Asinh,Atanh} | s[3]
        {Sigmoid,Abs,Sign,Erf,Erfc,Erfinv,Relu,Relu6,LeakyRelu,Elu,Selu,Softplus,Softsign,Floor,Round} | s[3]
        {Sqrt,Rsqrt,Log,Log1p,Ndtri,Lgamma,Digamma} | x[3]
        Exp | x[3] ; Acosh | $0
        {Neg,Square,Sqrt,Rsqrt,Reciprocal,Exp,Log,Sin,Tanh,Sigmoid,Conj} | c[2]
        {Real,Imag,Angle,ComplexAbs} Tout=float64 | c[2]
        Complex Tout=complex128 | x[2,1] | x[3]
        {Add,AddV2,Sub,Mul,MulNoNan,Div,RealDiv,DivNoNan,FloorMod,SquaredDifference} | s[2,1] | x[3]
        {Maximum,Minimum,Pow,Atan2,Xlogy,Xlog1py,Xdivy} | x[2,1] | x[3]
        {Mul,RealDiv,Pow} | c[2] | c[]
        AddN | x[2] | x[2] | x[2]
        Cast DstT={float32,complex128} | x[2]
        Select | bool [true, false] | x[2,3] | x[2,3]
        SelectV2 | bool [true, false] | x[3,1] | x[]
        ClipByValue | s[4] | s[4] | float64 [1, 1, 1, 1]
        {Identity,Snapshot,DeepCopy} | x[2]
        CheckNumerics message=m | x[2]
        IdentityN | x[2] | int32 1 | x[3]
    ");
}

#[test]
fn reductions() {
    check_table(
        check,
        "
        {Sum,Mean,Max,Min,Prod,EuclideanNorm} keep_dims={true,false} | x[2,3,2] | int32 [0, -1]
        {Sum,Mean,Prod} | x[2,3] | int64 1
        Sum | x[] | int32[0] []
        Relu | s[2,3] ; Prod | $0 | int32 1
        L2Loss | s[3]
        {Cumsum,Cumprod} exclusive={true,false} reverse={true,false} | x[2,3] | int32 1
        Segment{Sum,Mean,Max,Min} | x[4,2] | int32 [0, 0, 2, 2]
        UnsortedSegment{Sum,Max,Min} | x[4,2] | int64 [1, -1, 1, 0] | int32 2
        SparseSegment{Sum,Mean,SqrtN} | x[3,2] | int32 [2, 0, 2] | int32 [0, 0, 1]
        SparseSegmentMeanWithNumSegments | x[3,2] | int32 [2, 0] | int32 [0, 0] | int32 1
    ",
    );
}

#[test]
fn rearrangements() {
    check_table(check, "
        Reshape | x[2,3] | int32 [-1]
        ExpandDims | x[2] | int32 0 ; Squeeze | $0
        BroadcastTo | x[2,1] | int32 [2, 2, 3]
        Fill | int32 [2, 2] | x[]
        {Transpose,ConjugateTranspose} | c[2,3,2] | int64 [1, 2, 0]
        ConcatV2 | x[2,1] | x[2,3] | x[2,0] | int32 -1
        Concat | int32 0 | x[1,2] | x[2,2]
        Split num_split={1,2} | int32 1 | x[2,4] ; Neg | $0
        SplitV num_split=2 | x[4] | int32 [1, -1] | int32 0
        Pack axis=-1 | x[2] | x[2]
        Unpack num=3 axis=1 | x[2,3]
        Tile | x[2,2] | int64 [2, 3]
        Slice | x[3,3] | int32 [1, 0] | int32 [-1, 2]
        StridedSlice shrink_axis_mask=1 end_mask=2 | x[2,5] | int64 [1, 4] | int64 [2, 0] | int64 [1, -2]
        TensorStridedSliceUpdate | x[4] | int32 [1] | int32 [3] | int32 [1] | x[2]
        Pad | x[2,1] | int32 [[1, 0], [2, 1]]
        PadV2 | x[2] | int64 [[1, 2]] | x[]
        MirrorPad mode={REFLECT,SYMMETRIC} | x[3] | int32 [[2, 1]]
        ReverseV2 | x[2,3] | int32 [1]
        ReverseSequence seq_dim=1 | x[2,3] | int64 [2, 3]
        Roll | x[4] | int32 1 | int32 0
        {SpaceToBatchND,BatchToSpaceND} | x[2,2,1] | int32 [2] | int32 [[1, 1]]
        {SpaceToBatch,BatchToSpace} block_size=2 | x[4,2,2,1] | int32 [[0, 0], [0, 0]]
        {SpaceToDepth,DepthToSpace} block_size=2 | x[1,2,2,4]
        {Diag,DiagPart,MatrixDiag,MatrixDiagPart} | x[2,2]
        MatrixBandPart | x[3,3] | int32 1 | int32 0
        MatrixDiagV3 | x[2] | int32 1 | int32 -1 | int32 -1 | float64 0
        MatrixDiagPartV3 | x[2,3] | int32 [0, 1] | float64 0
        MatrixSetDiagV3 | x[2,3] | x[2] | int32 1
    ");
}

#[test]
fn indexing() {
    check_table(
        check,
        "
        Gather | x[3,2] | int64 [[2, 0], [2, 2]]
        GatherV2 | x[2,3,2] | int32 [1, 1] | int32 {0,1,-1}
        GatherV2 | x[2,3] | int32 2 | int32 1
        GatherV2 batch_dims={1,-1} | x[2,2,3] | int32 [[2, 2], [0, 1]] | int32 2
        GatherNd | x[2,2,2] | int64 [[1, 0], [1, 0]]
        TopKV2 | x[2,4] | int32 2
        ScatterNd | int32 [[1], [1]] | x[2,2] | int32 [3, 2]
        TensorScatter{Update,Add,Sub} | x[3] | int32 [[2], [0]] | x[2]
        DynamicStitch | int32 [2, 0] | int32 1 | x[2,2] | x[2]
        DynamicPartition num_partitions=3 | x[3,2] | int32 [2, 0, 2]
        SparseToDense | int32 [[0, 1], [1, 0]] | int32 [2, 2] | x[{2,}] | x[]
        SparseFillEmptyRows | int64 [[0, 1], [2, 0]] | x[2] | int64 [4, 2] | x[]
    ",
    );
}

#[test]
fn products_and_transforms() {
    check_table(check, "
        MatMul transpose_a={true,false} transpose_b={true,false} | c[2,2] | c[2,2]
        BatchMatMulV2 adj_x={true,false} adj_y={true,false} | c[2,1,2,2] | c[2,2,2]
        BatchMatMul | x[2,1,3] | x[2,3,2]
        Einsum equation=abc,cde->abde | x[1,2,3] | x[3,2,2]
        Einsum equation=...ij,...jk->...ik | x[2,1,2,3] | x[2,3,1]
        Einsum equation=i...j,jk->...k | x[2,2,3] | x[3,2]
        Einsum equation=ii->{,i} | x[3,3]
        Cross | x[2,3] | x[2,3]
        SparseTensorDenseMatMul adjoint_a={true,false} adjoint_b={true,false} | int64 [[0, 1], [1, 1]] | c[2] | int64 [2, 2] | c[2,2]
        MatrixInverse adjoint={true,false} | s[2,3,3]
        MatrixDeterminant | s[2,3,3]
        {MatrixSolve,MatrixTriangularSolve} adjoint={true,false} | s[3,3] | x[3,2]
        {FFT,IFFT,FFT2D,IFFT2D,FFT3D,IFFT3D} | c[1,2,3]
        RFFT Tcomplex=complex128 | x[2,5] | int32 [{4,5}]
        IRFFT Treal=float64 | c[2,4] | int32 [{4,6,7}]
    ");
}

#[test]
fn layers() {
    check_table(check, "
        {Conv2D,DepthwiseConv2dNative} strides=[1,2,2,1] padding={SAME,VALID} | x[1,4,3,2] | x[2,2,2,2]
        Conv2D strides=[1,1,1,1] dilations=[1,2,1,1] padding=EXPLICIT explicit_paddings=[0,0,1,0,0,1,0,0] | x[1,3,2,1] | x[2,2,1,2]
        Conv3D strides=[1,1,1,1,1] padding=SAME | x[1,2,2,2,1] | x[2,1,2,1,2]
        Conv2DBackpropInput strides=[1,2,2,1] padding=SAME | int32 [1, 4, 4, 1] | x[3,3,1,2] | x[1,2,2,2]
        Conv2DBackpropFilter strides=[1,1,1,1] padding=VALID | x[1,3,3,1] | int32 [2, 2, 1, 1] | x[1,2,2,1]
        Dilation2D strides=[1,1,1,1] rates=[1,1,1,1] padding=VALID | x[1,3,3,1] | s[2,2,1]
        BiasAdd data_format={NHWC,NCHW} | x[1,2,2,2] | x[2]
        {MaxPool,AvgPool,MaxPoolWithArgmax} ksize=[1,2,2,1] strides=[1,1,2,1] padding=SAME | x[1,3,3,1]
        {MaxPool3D,AvgPool3D} ksize=[1,2,2,1,1] strides=[1,1,1,1,1] padding=VALID | f[1,2,3,1,1]
        MaxPoolV2 padding=VALID | x[1,3,3,1] | int32 [1, 2, 2, 1] | int32 [1, 1, 1, 1]
        LRN depth_radius=1 | f[1,1,2,4]
        FusedBatchNorm{,V2,V3} data_format={NHWC,NCHW} | f[2,2,1,2] | f[2] | f[2] | float32[0] [] | float32[0] []
        FusedBatchNormV3 is_training=false | f[2,1,1,2] | f[2] | f[2] | float32 [1, 2] | float32 [3, 4]
        BatchNormWithGlobalNormalization variance_epsilon=0.5 scale_after_normalization={true,false} | x[1,1,2,2] | x[2] | x[2] | x[2] | x[2]
        ExtractImagePatches ksizes=[1,2,2,1] strides=[1,1,1,1] rates=[1,1,1,1] padding=SAME | x[1,2,2,2]
        ExtractVolumePatches ksizes=[1,2,1,1,1] strides=[1,1,1,1,1] padding=VALID | x[1,3,1,1,1]
        LSTMBlockCell use_peephole=true | f[2,1] | f[2,2] | f[2,2] | f[3,8] | f[2] | f[2] | f[2] | f[8] ; Mul | $0:1 | $0:6
        BlockLSTM{,V2} | int64 2 | f[2,1,1] | f[1,1] | f[1,1] | f[2,4] | f[1] | f[1] | f[1] | f[4] ; Mul | $0:1 | $0:6
        GRUBlockCell | f[2,1] | f[2,2] | f[3,4] | f[3,2] | f[4] | f[2] ; Neg | $0:3
        {Softmax,LogSoftmax} | s[2,3]
        Softmax | s[2,3] ; SoftmaxCrossEntropyWithLogits | s[2,3] | $0
        SparseSoftmaxCrossEntropyWithLogits | s[2,3] | int32 [2, 0]
        CTCLoss | f[3,1,3] | int64 [[0, 0]] | int32 [1] | int32 [3]
        Resize{Bilinear,Bicubic,NearestNeighbor} half_pixel_centers={true,false} | f[1,2,3,1] | int32 [3, 4]
        CropAndResize | f[1,3,3,1] | f[1,4] | int32 [0] | int32 [2, 2]
    ");
}

#[test]
fn lists_and_arrays() {
    let list = "TensorListFromTensor | x[3,2] | int32 -1";
    let (of, array) = ("element_dtype=float64", "TensorArrayV3 dtype=float64 | int32 2");
    check_table(check, &format!("
        {list} ; TensorListGetItem {of} | $0 | int32 1 | int32 -1
        {list} ; TensorListGather {of} | $0 | int32 [2, 2, 0] | int32 -1
        {list} ; TensorListPopBack {of} | $0 | int32 -1
        {list} ; TensorListConcat {of} | $0
        {list} ; TensorListResize | $0 | int32 {{2,4}} ; TensorListStack {of} | $1 | int32 [2]
        {list} ; TensorListPushBack | $0 | x[2] ; TensorListStack {of} | $1 | int32 -1
        {list} ; TensorListSetItem | $0 | int32 1 | x[2] ; TensorListStack {of} | $1 | int32 -1
        {list} ; TensorListScatterIntoExistingList | $0 | x[2,2] | int32 [3, 0] ; TensorListStack {of} | $1 | int32 -1
        TensorListScatterV2 | x[2,2] | int32 [1, 0] | int32 -1 | int32 -1 ; TensorListStack {of} | $0 | int32 -1
        TensorListSplit | x[3,2] | int32 -1 | int64 [1, 2] ; TensorListGetItem {of} | $0 | int32 1 | int32 -1
        OptionalFromValue | x[2] ; OptionalGetValue output_types=[float64] output_shapes=[?] | $0
        {array} ; TensorArrayWriteV3 | $0 | int32 1 | x[2] | $0:1 ; TensorArrayReadV3 dtype=float64 | $0 | int32 1 | $1
        {array} ; TensorArrayScatterV3 | $0 | int32 [1, 0] | x[2,2] | $0:1 ; TensorArrayGatherV3 dtype=float64 | $0 | int32 [1] | $1
        {array} ; TensorArraySplitV3 | $0 | x[3] | int64 [1, 2] | $0:1 ; TensorArrayConcatV3 dtype=float64 | $0 | $1
    "));
}

#[test]
fn gradients_of_gradients() {
    check_table(
        check_twice,
        "
        {Tanh,Sigmoid,Relu,Relu6,LeakyRelu,Elu,Selu,Softplus,Softmax} | s[3]
        {Sqrt,Rsqrt} | x[3]
        BiasAdd | x[2,2] | x[2]
        MatMul | x[1,2] | x[2,2]
        {MaxPool,AvgPool} ksize=[1,2,1,1] strides=[1,1,1,1] padding=VALID | x[1,3,1,1]
        StridedSlice | x[3] | int32 [1] | int32 [3] | int32 [1]
        MirrorPad mode=REFLECT | x[3] | int32 [[2, 1]]
        SparseSoftmaxCrossEntropyWithLogits | s[1,3] | int32 [2]
    ",
    );
}
