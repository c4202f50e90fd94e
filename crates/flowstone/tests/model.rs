//! Loading, running, saving and restoring models.

use std::fs;
use std::path::Path;

use flowstone::{Code, DType, Graph, Model, ModelOptions, Result, Tensor};
use flowstone_formats::checkpoint::{self, Saved};
use flowstone_formats::proto::collection_def::{Kind, NodeList};
use flowstone_formats::proto::tensor_info::Encoding;
use flowstone_formats::proto::{AssetFileDef, CollectionDef, SavedModelParts, TensorInfo};
use flowstone_formats::{Codec, Message, MetaGraph};

/// A variable `v` that `set` assigns from `x`, with the nodes of a TensorFlow 1 saver.
fn training_graph(dtype: DType) -> Result<Graph> {
    let mut graph = Graph::new();
    let v = graph.op("VariableV2").name("v").attr("dtype", dtype);
    let v = v.attr("shape", flowstone::PartialShape::new([])).output()?;
    let x = graph.placeholder("x", dtype, [])?;
    graph.op("Assign").name("set").inputs([v, x]).finish()?;
    let path = graph.placeholder("save/Const", DType::String, [])?;
    let names = graph.constant(Tensor::strings([1], ["v"])?)?;
    let slices = graph.constant(Tensor::strings([1], [""])?)?;
    let save = graph.op("SaveV2").inputs([path, names, slices]).input_list([v]).finish()?;
    graph.op("Identity").name("save/control_dependency").input(path).after([save]).finish()?;
    let restore = graph.op("RestoreV2").inputs([path, names, slices]).attr("dtypes", [dtype]);
    let restored = restore.output()?;
    graph.op("Assign").name("save/restore_all").inputs([v, restored]).finish()?;
    Ok(graph)
}

#[test]
fn variables_are_saved_and_restored() -> Result<()> {
    let (folder, elsewhere) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let (prefix, other) = (folder.path().join("m"), elsewhere.path().join("new/m"));
    let meta = MetaGraph::default().encode(&training_graph(DType::I32)?.to_def())?;
    fs::write(folder.path().join("m.meta"), meta).unwrap();
    let value = |model: &Model| model.run([], &["v"]).map(|mut values| values.remove(0));

    let model = Model::load(&prefix)?;
    assert!(value(&model).unwrap_err().message().contains("No checkpoint was found"));
    for (number, prefix) in [(1, &prefix), (2, &other)] {
        model.run([("x", number.into())], &["set"])?;
        model.save(prefix)?;
    }
    let path = Tensor::string(other.to_str().unwrap());
    let unasked = model.run([("save/Const", path)], &["save/control_dependency"]);
    assert_eq!(unasked.unwrap_err().code(), Code::PermissionDenied);

    let model = Model::load(folder.path())?;
    assert_eq!((value(&model), model.checkpoint()), (Ok(1.into()), Some(&*prefix)));
    model.restore(&other)?;
    assert_eq!(value(&model)?, 2.into());
    let mut options = ModelOptions::default();
    options.checkpoint = Some(other.with_extension("index"));
    assert_eq!(value(&Model::load_with(&prefix, &options)?)?, 2.into());
    Ok(())
}

#[test]
fn a_sharded_v1_checkpoint_is_found_through_its_pattern() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    let meta = MetaGraph::default().encode(&training_graph(DType::I32)?.to_def())?;
    fs::write(at("m-3.meta"), meta).unwrap();
    fs::write(at("checkpoint"), "model_checkpoint_path: '/old/m-3-?????-of-00002'").unwrap();
    checkpoint::write_v1(&at("m-3-00000-of-00002"), &[Saved::whole("u", 1.into())])?;
    checkpoint::write_v1(&at("m-3-00001-of-00002"), &[Saved::whole("v", 2.into())])?;
    assert_eq!(Model::load(folder.path())?.run([], &["v"])?, [2.into()]);
    Ok(())
}

/// A SavedModel whose init op reads an asset into `v`; each set of tags has its own asset.
fn write_saved_model(folder: &Path, assets: &[(&str, &str)]) -> Result<()> {
    let mut graph = training_graph(DType::String)?;
    let (v, path) = (graph.output_named("v")?, graph.output_named("x")?);
    let contents = graph.apply("ReadFile", &[path])?;
    graph.op("Assign").name("init").inputs([v, contents]).finish()?;
    let encode = |&(tags, filename): &(&str, &str)| {
        let init = Kind::NodeList(NodeList { value: vec!["init".into()] });
        let tensor =
            TensorInfo { encoding: Some(Encoding::Name("x:0".into())), ..Default::default() };
        let meta = MetaGraph {
            tags: tags.split(',').map(String::from).collect(),
            collections: [("legacy_init_op".into(), CollectionDef { kind: Some(init) })].into(),
            asset_files: vec![AssetFileDef {
                tensor_info: Some(tensor),
                filename: filename.into(),
            }],
            ..Default::default()
        };
        Ok(meta.encode(&graph.to_def())?.into())
    };
    let meta_graphs = assets.iter().map(encode).collect::<Result<_>>()?;
    fs::create_dir_all(folder.join("assets")).unwrap();
    let parts = SavedModelParts { saved_model_schema_version: 1, meta_graphs };
    fs::write(folder.join("saved_model.pb"), parts.encode_to_vec()).unwrap();
    Ok(())
}

#[test]
fn tags_pick_a_graph_and_assets_stay_in_its_folder() -> Result<()> {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("export");
    write_saved_model(&folder, &[("serve,gpu", "a"), ("serve", "b"), ("thief", "../../c")])?;
    for (path, text) in [("assets/a", "a"), ("assets/b", "b"), ("../c", "c")] {
        fs::write(folder.join(path), text).unwrap();
    }
    let cases: [(&[&str], _); 4] = [
        (&[], Ok("b")),
        (&["gpu", "serve"], Ok("a")),
        (&["gpu"], Err(Code::NotFound)),
        (&["thief"], Err(Code::PermissionDenied)),
    ];
    for (tags, expected) in cases {
        let mut options = ModelOptions::default();
        options.tags = tags.iter().map(|&tag| tag.into()).collect();
        let value = Model::load_with(&folder, &options).and_then(|model| model.run([], &["v"]));
        assert_eq!(value.map_err(|error| error.code()), expected.map(|text| vec![text.into()]));
    }
    Ok(())
}

#[test]
fn a_saved_model_without_its_variables_says_so() -> Result<()> {
    let (folder, root) = (tempfile::tempdir().unwrap(), env!("CARGO_MANIFEST_DIR"));
    let graph = format!("{root}/../../examples/digits/model/saved_model.pb");
    fs::copy(graph, folder.path().join("saved_model.pb")).unwrap();
    let image = Tensor::filled([1, 8, 8, 1], 0u8)?;
    let error = Model::load(folder.path())?.run([("image", image)], &["digit"]).unwrap_err();
    assert!(error.message().contains("variables/variables.index is missing"), "{error}");
    Ok(())
}

#[test]
fn a_cut_file_never_loads_as_if_whole() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    write_saved_model(folder.path(), &[("serve", "a")])?;
    let path = folder.path().join("saved_model.pb");
    let whole = fs::read(&path).unwrap();
    for length in 2..whole.len() {
        fs::write(&path, &whole[..length]).unwrap();
        let error = Model::load(folder.path()).unwrap_err();
        assert!(error.message().contains("truncated"), "{length} bytes: {error}");
    }
    let graph = training_graph(DType::I32)?.to_def().encode()?;
    fs::write(&path, &graph[..graph.len() - 1]).unwrap();
    assert_eq!(Model::load(&path).unwrap_err().code(), Code::DataLoss);
    Ok(())
}
