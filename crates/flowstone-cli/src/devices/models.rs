//! The benchmark's five networks, built here with made-up weights, which don't affect speed.

use flowstone::{DType, Dataflow, Graph, Output, Result, Tensor};

type Builder = fn(&mut Network, Output) -> Result<Output>;

/// Each model's name, the shape of its input, and its layers.
pub(super) const MODELS: [(&str, &[usize], Builder); 5] = [
    ("mlp", &[1, 784], mlp),
    ("lstm", &[128, 1, 128], lstm),
    ("mobilenet_v2", &[1, 224, 224, 3], mobilenet),
    ("resnet50", &[1, 224, 224, 3], resnet),
    ("transformer", &[128, 768], transformer),
];

#[derive(Default)]
pub(super) struct Network {
    pub(super) graph: Graph,
    random: u64,
}

impl Network {
    /// Uniform values with a mean of zero and this standard deviation.
    pub(super) fn noise(&mut self, dims: &[usize], deviation: f32) -> Result<Tensor> {
        let mut tensor = Tensor::zeros(DType::F32, dims)?;
        for value in tensor.as_mut_slice::<f32>()? {
            self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            *value = (self.random >> 32) as i32 as f32 / i32::MAX as f32 * 3f32.sqrt() * deviation;
        }
        Ok(tensor)
    }

    /// Weights that keep the scale of a sum of `inputs` values.
    fn weights(&mut self, dims: &[usize], inputs: usize) -> Result<Output> {
        let values = self.noise(dims, (inputs as f32).sqrt().recip())?;
        self.graph.constant(values)
    }

    fn apply(&mut self, op: &str, inputs: &[Output]) -> Result<Output> {
        self.graph.apply(op, inputs)
    }

    fn with(&mut self, op: &str, x: Output, constant: impl Into<Tensor>) -> Result<Output> {
        let constant = self.graph.constant(constant.into())?;
        self.apply(op, &[x, constant])
    }

    fn dense(&mut self, x: Output, inputs: usize, outputs: usize) -> Result<Output> {
        let (weights, bias) =
            (self.weights(&[inputs, outputs], inputs)?, self.weights(&[outputs], 100)?);
        let product = self.apply("MatMul", &[x, weights])?;
        self.apply("BiasAdd", &[product, bias])
    }

    /// A convolution, batch normalisation and an activation. No `outputs` make it depthwise.
    fn layer(
        &mut self,
        x: Output,
        (size, stride): (usize, i64),
        (inputs, outputs): (usize, Option<usize>),
        activation: &str,
    ) -> Result<Output> {
        let (op, depth) =
            if outputs.is_some() { ("Conv2D", inputs) } else { ("DepthwiseConv2dNative", 1) };
        let filter =
            self.weights(&[size, size, inputs, outputs.unwrap_or(1)], size * size * depth)?;
        let node = self.graph.op(op).inputs([x, filter]).attr("padding", "SAME");
        let x = node.attr("strides", [1, stride, stride, 1]).output()?;
        let channels = outputs.unwrap_or(inputs);
        let (ones, small) = (
            self.graph.constant(Tensor::filled([channels], 1f32)?)?,
            self.weights(&[channels], 100)?,
        );
        let norm = self.graph.op("FusedBatchNormV3").inputs([x, ones, small, small, ones]);
        let x = norm.attr("is_training", false).finish()?.output(0);
        self.apply(activation, &[x])
    }

    fn classifier(&mut self, x: Output, channels: usize) -> Result<Output> {
        let pooled = self.with("Mean", x, [1, 2])?;
        self.dense(pooled, channels, 1000)
    }

    /// The layer norm of `x + y`.
    fn normalized(&mut self, x: Output, y: Output, width: usize) -> Result<Output> {
        let (x, last) = (self.apply("AddV2", &[x, y])?, self.graph.constant(-1)?);
        let mean = self.graph.op("Mean").inputs([x, last]).attr("keep_dims", true).output()?;
        let centred = self.apply("Sub", &[x, mean])?;
        let squares = self.apply("Square", &[centred])?;
        let variance =
            self.graph.op("Mean").inputs([squares, last]).attr("keep_dims", true).output()?;
        let variance = self.with("AddV2", variance, 1e-3f32)?;
        let (scale, gain, bias) = (
            self.apply("Rsqrt", &[variance])?,
            self.weights(&[width], 1)?,
            self.weights(&[width], 100)?,
        );
        let x = self.apply("Mul", &[centred, scale])?;
        let x = self.apply("Mul", &[x, gain])?;
        self.apply("AddV2", &[x, bias])
    }
}

fn mlp(net: &mut Network, x: Output) -> Result<Output> {
    [(784, 512), (512, 512), (512, 10)].into_iter().try_fold(x, |x, (inputs, outputs)| {
        let x = net.dense(x, inputs, outputs)?;
        net.apply("Relu", &[x])
    })
}

/// Two layers of 256 cells, over 128 steps.
fn lstm(net: &mut Network, x: Output) -> Result<Output> {
    let weights = [net.weights(&[384, 1024], 384)?, net.weights(&[512, 1024], 512)?];
    let graph = &mut net.graph;
    let (zero, one, steps) = (graph.constant(0)?, graph.constant(1)?, graph.constant(128)?);
    let (any, blank) = (graph.constant(-1)?, graph.constant(Tensor::zeros(DType::F32, [1, 256])?)?);
    let items = graph.apply("TensorListFromTensor", &[x, any])?;
    let body = |graph: &mut Graph, state: &[Output]| {
        let item = graph.op("TensorListGetItem").inputs([items, state[0], any]);
        let mut x = item.attr("element_dtype", DType::F32).output()?;
        let mut next = vec![graph.apply("AddV2", &[state[0], one])?];
        for (&weights, state) in weights.iter().zip(state[1..].chunks(2)) {
            let joined = graph.op("ConcatV2").input_list(vec![x, state[0]]).input(one).output()?;
            let product = graph.apply("MatMul", &[joined, weights])?;
            let parts = graph.op("Split").inputs([one, product]).attr("num_split", 4).finish()?;
            let mut gate = |op, index| graph.apply(op, &[parts.output(index)]);
            let (admit, keep, new, show) =
                (gate("Sigmoid", 0)?, gate("Sigmoid", 1)?, gate("Tanh", 2)?, gate("Sigmoid", 3)?);
            let (kept, new) =
                (graph.apply("Mul", &[keep, state[1]])?, graph.apply("Mul", &[admit, new])?);
            let cell = graph.apply("AddV2", &[kept, new])?;
            let squashed = graph.apply("Tanh", &[cell])?;
            x = graph.apply("Mul", &[show, squashed])?;
            next.extend([x, cell]);
        }
        Ok(next)
    };
    let goes_on = |graph: &mut Graph, state: &[Output]| graph.apply("Less", &[state[0], steps]);
    Ok(graph.while_loop(&[zero, blank, blank, blank, blank], goes_on, body)?[3])
}

fn mobilenet(net: &mut Network, x: Output) -> Result<Output> {
    let (mut x, mut channels) = (net.layer(x, (3, 2), (3, Some(32)), "Relu6")?, 32);
    let stages =
        [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)];
    for (outputs, blocks, stride) in stages {
        for block in 0..blocks {
            let (wide, y) = match outputs {
                16 => (channels, x),
                _ => (6 * channels, net.layer(x, (1, 1), (channels, Some(6 * channels)), "Relu6")?),
            };
            let y =
                net.layer(y, (3, if block == 0 { stride } else { 1 }), (wide, None), "Relu6")?;
            let y = net.layer(y, (1, 1), (wide, Some(outputs)), "Identity")?;
            (x, channels) = (if block == 0 { y } else { net.apply("AddV2", &[x, y])? }, outputs);
        }
    }
    let x = net.layer(x, (1, 1), (channels, Some(1280)), "Relu6")?;
    net.classifier(x, 1280)
}

fn resnet(net: &mut Network, x: Output) -> Result<Output> {
    let x = net.layer(x, (7, 2), (3, Some(64)), "Relu")?;
    let pool = net.graph.op("MaxPool").input(x).attr("padding", "SAME").attr("ksize", [1, 3, 3, 1]);
    let (mut x, mut channels) = (pool.attr("strides", [1, 2, 2, 1]).output()?, 64);
    for (narrow, blocks, stride) in [(64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)] {
        for block in 0..blocks {
            let first = (1, if block == 0 { stride } else { 1 });
            let y = net.layer(x, first, (channels, Some(narrow)), "Relu")?;
            let y = net.layer(y, (3, 1), (narrow, Some(narrow)), "Relu")?;
            let y = net.layer(y, (1, 1), (narrow, Some(4 * narrow)), "Identity")?;
            if block == 0 {
                x = net.layer(x, first, (channels, Some(4 * narrow)), "Identity")?;
            }
            let sum = net.apply("AddV2", &[x, y])?;
            (x, channels) = (net.apply("Relu", &[sum])?, 4 * narrow);
        }
    }
    net.classifier(x, channels)
}

/// The size of DistilBERT's encoder, at 128 tokens.
fn transformer(net: &mut Network, mut x: Output) -> Result<Output> {
    for _ in 0..6 {
        let mut heads = || {
            let flat = net.dense(x, 768, 768)?;
            let split = net.with("Reshape", flat, [128, 12, 64])?;
            net.with("Transpose", split, [1, 0, 2])
        };
        let (queries, keys, values) = (heads()?, heads()?, heads()?);
        let queries = net.with("Mul", queries, 0.125f32)?;
        let scores =
            net.graph.op("BatchMatMulV2").inputs([queries, keys]).attr("adj_y", true).output()?;
        let shares = net.apply("Softmax", &[scores])?;
        let mixed = net.apply("BatchMatMulV2", &[shares, values])?;
        let mixed = net.with("Transpose", mixed, [1, 0, 2])?;
        let mixed = net.with("Reshape", mixed, [128, 768])?;
        let attended = net.dense(mixed, 768, 768)?;
        x = net.normalized(x, attended, 768)?;
        let wide = net.dense(x, 768, 3072)?;
        let (half, scaled) =
            (net.with("Mul", wide, 0.5f32)?, net.with("RealDiv", wide, 2f32.sqrt())?);
        let erf = net.apply("Erf", &[scaled])?;
        let gate = net.with("AddV2", erf, 1f32)?;
        let wide = net.apply("Mul", &[half, gate])?;
        let narrow = net.dense(wide, 3072, 768)?;
        x = net.normalized(x, narrow, 768)?;
    }
    Ok(x)
}
