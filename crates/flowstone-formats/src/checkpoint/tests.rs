use std::fs;

use flowstone_tensor::{DTypes, Variant};

use super::*;
use crate::EncodedVariant;
use crate::files::allow_all;

type Writer = fn(&Path, &[Saved]) -> Result<()>;

fn slice(text: &str) -> Slice {
    Slice::parse(text).unwrap().unwrap()
}

#[test]
fn every_type_round_trips_in_both_formats() {
    let numbers = DTypes::POD.iter().map(|dtype| {
        let bytes: Vec<u8> = (0..6 * dtype.size()).map(|i| (i * 29) as u8).collect();
        Tensor::from_bytes(dtype, [3, 2], &bytes).unwrap()
    });
    let others = [Tensor::strings([3], ["a", "", "bc"]).unwrap(), 7.into(), Tensor::default()];
    // Long names spread the entries over several blocks.
    let named = |(at, tensor)| Saved::whole(format!("{at}{}", "x".repeat(30_000)), tensor);
    let saved: Vec<_> = numbers.chain(others).enumerate().map(named).collect();
    for writer in [write as Writer, write_v1] {
        let folder = tempfile::tempdir().unwrap();
        let prefix = folder.path().join("new [1]/model");
        writer(&prefix, &saved).unwrap();
        let checkpoint = Checkpoint::open(&prefix, &allow_all).unwrap();
        for Saved { name, tensor, .. } in &saved {
            assert_eq!(checkpoint.read(name).as_ref(), Ok(tensor));
        }
        assert_eq!(checkpoint.read("other").unwrap_err().code(), Code::NotFound);
    }
}

#[test]
fn variants_round_trip() {
    let folder = tempfile::tempdir().unwrap();
    let prefix = folder.path().join("model");
    let value =
        EncodedVariant { type_name: "T".into(), metadata: "m".into(), tensors: vec![1.into()] };
    write(&prefix, &[Saved::whole("v", Tensor::filled([2], Variant::new(value)).unwrap())])
        .unwrap();
    let read = Checkpoint::open(&prefix, &allow_all).unwrap().read("v").unwrap();
    let last = read.as_slice::<Variant>().unwrap()[1].get::<EncodedVariant>().unwrap();
    assert_eq!((&last.metadata[..], &last.tensors[..]), (&b"m"[..], &[1.into()][..]));
}

#[test]
fn slices_from_several_shards_can_be_cut_anew() {
    let left = Saved::part("w", slice("2 3 -:0,1"), [[1], [4]].into()).unwrap();
    let right = Saved::part("w", slice("2 3 -:1,2"), [[2, 3], [5, 6]].into()).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    for (shard, saved) in [left, right].iter().map(std::slice::from_ref).enumerate() {
        write(&at(&format!("part{shard}")), saved).unwrap();
        write_v1(&at(&format!("v1-0000{shard}-of-00002")), saved).unwrap();
    }
    let lacking = Checkpoint::open(&at("part0"), &allow_all).unwrap().read("w");
    assert!(lacking.unwrap_err().message().contains("lacks 4 values"));
    merge(&[at("part0"), at("gone"), at("part1")], &at("v2"), true, &allow_all).unwrap();
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 5);
    merge(&[at("v2")], &at("v2"), false, &allow_all).unwrap();
    for name in ["v2", "v1", "v1-?????-of-00002"] {
        let checkpoint = Checkpoint::open(&at(name), &allow_all).unwrap();
        assert_eq!(checkpoint.read("w"), Ok([[1, 2, 3], [4, 5, 6]].into()));
        assert_eq!(checkpoint.read_slice("w", &slice("2 3 1,1:0,2")), Ok([[4, 5]].into()));
        assert!(checkpoint.read_slice("w", &slice("3 2 -:-")).is_err());
    }
}

#[test]
fn no_damage_to_a_byte_goes_unnoticed() {
    let folder = tempfile::tempdir().unwrap();
    let prefix = folder.path().join("model");
    let saved = [Saved::whole("a", [1.5f32, 2.0].into()), Saved::whole("b", "text".into())];
    write(&prefix, &saved).unwrap();
    let read = || {
        let checkpoint = Checkpoint::open(&prefix, &allow_all)?;
        saved.iter().map(|saved| checkpoint.read(&saved.name)).collect::<Result<Vec<_>>>()
    };
    let intact = read().unwrap();
    for path in [index_path(&prefix), bundle::shard_path(&prefix, 0, 1)] {
        let bytes = fs::read(&path).unwrap();
        for at in 0..bytes.len() {
            let mut flipped = bytes.clone();
            flipped[at] ^= 0x81;
            fs::write(&path, flipped).unwrap();
            assert!(read().ok().is_none_or(|tensors| tensors == intact), "byte {at}");
            fs::write(&path, &bytes[..at]).unwrap();
            assert!(read().unwrap_err().message().contains("truncated"), "{at} bytes");
        }
        fs::write(&path, bytes).unwrap();
    }
}
