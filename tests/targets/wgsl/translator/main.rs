//! Writes NAME.metal and NAME.hlsl beside each NAME.wgsl, as wgpu would for Metal and Direct3D 12.

use std::{env, error::Error, fs, path::Path, process::ExitCode};

use naga::back::{hlsl, msl};
use naga::proc::{BoundsCheckPolicies, BoundsCheckPolicy::Restrict};
use naga::valid::{Capabilities, ValidationFlags, Validator};

fn translate(path: &Path) -> Result<(), Box<dyn Error>> {
    let text = fs::read_to_string(path)?;
    let module = naga::front::wgsl::parse_str(&text).map_err(|error| error.emit_to_string(&text))?;
    let mut validator = Validator::new(ValidationFlags::all(), Capabilities::SHADER_FLOAT16_IN_FLOAT32);
    let info = validator.validate(&module).map_err(|error| error.emit_to_string(&text))?;

    let bounds_check_policies = BoundsCheckPolicies { index: Restrict, buffer: Restrict, ..Default::default() };
    let options = msl::Options { lang_version: (2, 1), bounds_check_policies, ..Default::default() };
    let (metal, translated) = msl::write_string(&module, &info, &options, &Default::default())?;
    translated.entry_point_names.into_iter().collect::<Result<Vec<_>, _>>()?;
    fs::write(path.with_extension("metal"), metal)?;

    let (mut direct3d, options, pipeline) = (String::new(), Default::default(), Default::default());
    let translated = hlsl::Writer::new(&mut direct3d, &options, &pipeline).write(&module, &info, None)?;
    translated.entry_point_names.into_iter().collect::<Result<Vec<_>, _>>()?;
    Ok(fs::write(path.with_extension("hlsl"), direct3d)?)
}

fn main() -> ExitCode {
    let mut code = ExitCode::SUCCESS;
    for name in env::args().skip(1) {
        if let Err(error) = translate(Path::new(&name)) {
            eprintln!("{name}: {error}");
            code = ExitCode::FAILURE;
        }
    }
    code
}
