// A window over NHWC images. A place is (offset of image and channel, y, x), and places add up.

// Where the window of an output pixel starts.
fn window_of(pixel: u32) -> vec3<i32> {
    let line = pixel / p.x_output;
    return vec3(
        i32(line / p.y_output * p.y_input * p.x_input * p.channels),
        i32(line % p.y_output * p.y_stride - p.y_pad),
        i32(pixel % p.x_output * p.x_stride - p.x_pad));
}

// How far a tap's channel is from the window's start.
fn tap_of(tap: u32, channel: u32) -> vec3<i32> {
    return vec3(i32(channel), i32(tap / p.x_size * p.y_dilation), i32(tap % p.x_size * p.x_dilation));
}

fn is_inside(place: vec3<i32>) -> bool { return u32(place.y) < p.y_input && u32(place.z) < p.x_input; }

fn index_of(place: vec3<i32>) -> u32 {
    return u32(place.x) + (u32(place.y) * p.x_input + u32(place.z)) * p.channels;
}

// The image of an input pixel, and its y and x among the padding.
fn padded(pixel: u32) -> vec3<i32> {
    let line = pixel / p.x_input;
    return vec3(i32(line / p.y_input), i32(line % p.y_input + p.y_pad), i32(pixel % p.x_input + p.x_pad));
}

// The output pixel whose window starts at a padded position, or -1.
fn output_at(start: vec3<i32>) -> i32 {
    let y = u32(start.y) / p.y_stride;
    let x = u32(start.z) / p.x_stride;
    let exact = i32(y * p.y_stride) == start.y && i32(x * p.x_stride) == start.z;
    let exists = exact && min(start.y, start.z) >= 0 && y < p.y_output && x < p.x_output;
    return select(-1, i32((u32(start.x) * p.y_output + y) * p.x_output + x), exists);
}
