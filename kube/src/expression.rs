//! Evaluates the CEL expressions that select devices, with Kubernetes's functions for quantities and
//! versions.

use std::any::Any;
use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, LazyLock};

use cel::extractors::This;
use cel::objects::Opaque;
use cel::{Context, DeclarationError, Env, ExecutionError, Program, RuntimeOptions, Value, extensions};

use crate::read::{Attribute, DraDevice, quantity};

/// The most steps of all the loops in one evaluation.
const MAX_ITERATIONS: u64 = 10_000;
/// The most domains that one expression may name although the device has nothing in them.
const MAX_EMPTY_DOMAINS: usize = 16;

static ENV: LazyLock<Arc<Env>> =
    LazyLock::new(|| Arc::new(environment().expect("the extensions do not clash")));

thread_local! {
    static FUNCTIONS: Context<'static, 'static> = functions().expect("the functions do not clash");
}

/// A compiled device selector.
#[derive(Debug)]
pub(crate) struct Expression(Program);

/// A quantity, in thousandths.
#[derive(Debug, PartialEq, Eq)]
struct Quantity(i128);

/// A semantic version without its build metadata, which comparisons ignore.
#[derive(Debug, PartialEq, Eq)]
struct Semver(semver::Version);

impl Opaque for Quantity {
    fn runtime_type_name(&self) -> &str {
        "kubernetes.Quantity"
    }
}

impl Opaque for Semver {
    fn runtime_type_name(&self) -> &str {
        "kubernetes.Semver"
    }
}

type Evaluated<T> = Result<T, ExecutionError>;

fn parse_quantity(text: &str) -> Evaluated<Value> {
    let (sign, digits) = text.strip_prefix('-').map_or((1, text), |digits| (-1, digits));
    let size = quantity::parse(digits, 3)
        .ok_or_else(|| ExecutionError::function_error("quantity", "it is malformed"))?;
    Ok(Value::Opaque(Arc::new(Quantity(sign * i128::from(size)))))
}

fn parse_semver(text: &str) -> Evaluated<Value> {
    let version =
        semver::Version::parse(text).map_err(|error| ExecutionError::function_error("semver", error))?;
    Ok(Value::Opaque(Arc::new(Semver(semver::Version { build: semver::BuildMetadata::EMPTY, ..version }))))
}

fn as_type<T: Any>(value: &Value) -> Evaluated<&T> {
    let opaque = if let Value::Opaque(opaque) = value { opaque.downcast_ref() } else { None };
    opaque.ok_or_else(|| ExecutionError::unsupported_target_type(value.clone()))
}

/// Compares two quantities or two versions.
fn compare(one: &Value, other: &Value) -> Evaluated<Ordering> {
    match as_type::<Quantity>(one) {
        Ok(one) => Ok(one.0.cmp(&as_type::<Quantity>(other)?.0)),
        Err(_) => Ok(as_type::<Semver>(one)?.0.cmp(&as_type::<Semver>(other)?.0)),
    }
}

/// Adds a quantity or an integer, multiplied by `sign`, to a quantity.
fn add(one: &Value, other: &Value, sign: i128) -> Evaluated<Value> {
    let other =
        if let Value::Int(whole) = other { i128::from(*whole) * 1000 } else { as_type::<Quantity>(other)?.0 };
    Ok(Value::Opaque(Arc::new(Quantity(
        as_type::<Quantity>(one)?.0.saturating_add(other.saturating_mul(sign)),
    ))))
}

fn as_integer(value: &Value) -> Evaluated<i64> {
    let thousandths = as_type::<Quantity>(value)?.0;
    let whole = i64::try_from(thousandths / 1000).ok().filter(|_| thousandths % 1000 == 0);
    whole.ok_or_else(|| ExecutionError::function_error("asInteger", "the quantity is no integer"))
}

fn environment() -> Result<Env, DeclarationError> {
    let mut env = Env::stdlib().with_optional_support(true);
    env.add_extension(extensions::bindings)?;
    env.add_extension(extensions::strings)?;
    env.add_extension(extensions::lists)?;
    env.add_extension(extensions::sets)?;
    env.add_extension(extensions::two_var_comprehensions)?;
    env.set_options(RuntimeOptions::default().with_max_iterations(MAX_ITERATIONS));
    Ok(env)
}

fn functions() -> Result<Context<'static, 'static>, DeclarationError> {
    type Of = This<Value>;
    let mut all = Context::with_env(ENV.clone());
    all.add_function("quantity", |text: Arc<String>| parse_quantity(&text))?;
    all.add_function("isQuantity", |text: Arc<String>| parse_quantity(&text).is_ok())?;
    all.add_function("semver", |text: Arc<String>| parse_semver(&text))?;
    all.add_function("isSemver", |text: Arc<String>| parse_semver(&text).is_ok())?;
    all.add_function("compareTo", |This(one): Of, other: Value| {
        compare(&one, &other).map(|order| order as i64)
    })?;
    all.add_function("isLessThan", |This(one): Of, other: Value| compare(&one, &other).map(Ordering::is_lt))?;
    all.add_function("isGreaterThan", |This(one): Of, other: Value| {
        compare(&one, &other).map(Ordering::is_gt)
    })?;
    all.add_function("add", |This(one): Of, other: Value| add(&one, &other, 1))?;
    all.add_function("sub", |This(one): Of, other: Value| add(&one, &other, -1))?;
    all.add_function("asInteger", |This(one): Of| as_integer(&one))?;
    all.add_function("isInteger", |This(one): Of| as_integer(&one).is_ok())?;
    all.add_function("sign", |This(one): Of| as_type(&one).map(|Quantity(size)| size.signum() as i64))?;
    all.add_function("asApproximateFloat", |This(one): Of| {
        as_type(&one).map(|Quantity(size)| *size as f64 / 1e3)
    })?;
    all.add_function("major", |This(one): Of| as_type(&one).map(|Semver(version)| version.major as i64))?;
    all.add_function("minor", |This(one): Of| as_type(&one).map(|Semver(version)| version.minor as i64))?;
    all.add_function("patch", |This(one): Of| as_type(&one).map(|Semver(version)| version.patch as i64))?;
    Ok(all)
}

/// A map from each domain to the values in it. `values` has names such as `gpu.example.com/model`.
fn by_domain<T>(
    values: &BTreeMap<String, T>,
    empty: &[String],
    convert: fn(&T) -> Evaluated<Value>,
) -> Evaluated<Value> {
    let mut domains =
        HashMap::<_, HashMap<_, _>>::from_iter(empty.iter().map(|domain| (domain.clone(), HashMap::new())));
    for (name, value) in values {
        let (domain, name) = name.split_once('/').unwrap_or_default();
        domains.entry(domain.to_owned()).or_default().insert(name.to_owned(), convert(value)?);
    }
    Ok(domains.into())
}

fn attribute_value(attribute: &Attribute) -> Evaluated<Value> {
    match attribute {
        Attribute::Bool(value) => Ok(Value::Bool(*value)),
        Attribute::Int(value) => Ok(Value::Int(*value)),
        Attribute::String(value) => Ok(value.as_str().into()),
        Attribute::Version(text) => parse_semver(text),
    }
}

impl Expression {
    pub(crate) fn compile(text: &str) -> Result<Self, String> {
        let compiled = catch_unwind(|| ENV.compile(text).ok()).ok().flatten();
        compiled.map(Self).ok_or_else(|| "a selector uses syntax that berth does not implement".to_owned())
    }

    /// Whether a device of this driver is selected.
    pub(crate) fn selects(&self, driver: &str, device: &DraDevice) -> Result<bool, String> {
        // In Kubernetes, a domain in which the device has nothing is an empty map. The CEL library cannot
        // give a map a default value, so each missing key is added as a domain, and the expression is
        // evaluated again.
        let mut empty = Vec::new();
        loop {
            match catch_unwind(AssertUnwindSafe(|| self.evaluate(driver, device, &empty))) {
                Ok(Ok(Value::Bool(is_selected))) => return Ok(is_selected),
                Ok(Err(ExecutionError::NoSuchKey(key)))
                    if !empty.contains(&key) && empty.len() < MAX_EMPTY_DOMAINS =>
                {
                    empty.push(key.to_string());
                }
                Ok(Err(ExecutionError::UndeclaredReference(name))) => {
                    return Err(format!("a selector uses `{name}`, which berth does not implement"));
                }
                Ok(Err(error)) => return Err(format!("a selector has an error: {error}")),
                Ok(Ok(_)) | Err(_) => return Err("a selector gives neither true nor false".to_owned()),
            }
        }
    }

    fn evaluate(&self, driver: &str, device: &DraDevice, empty: &[String]) -> Evaluated<Value> {
        let fields = HashMap::from([
            ("driver", Value::from(driver)),
            ("allowMultipleAllocations", Value::Bool(false)),
            ("attributes", by_domain(&device.attributes, empty, attribute_value)?),
            ("capacity", by_domain(&device.capacity, empty, |text| parse_quantity(text))?),
        ]);
        FUNCTIONS.with(|functions| {
            let mut context = functions.new_inner_scope();
            context.add_variable_from_value("device", fields);
            self.0.execute(&context)
        })
    }
}

#[test]
fn selectors_see_a_device_as_kubernetes_shows_it() {
    let attributes = [
        ("model", Attribute::String("H100".into())),
        ("numa", Attribute::Int(1)),
        ("driverVersion", Attribute::Version("550.54.15".into())),
    ];
    let device = DraDevice {
        attributes: attributes.map(|(name, value)| (format!("gpu.example.com/{name}"), value)).into(),
        capacity: [("gpu.example.com/memory".to_owned(), "80Gi".to_owned())].into(),
        ..DraDevice::default()
    };
    let selects = |text: &str| {
        let text = text.replace("ATTRIBUTES", "device.attributes['gpu.example.com']");
        Expression::compile(&text.replace("MEMORY", "device.capacity['gpu.example.com'].memory"))?
            .selects("gpu.example.com", &device)
    };
    for text in [
        "device.driver == 'gpu.example.com' && ATTRIBUTES.numa < 2",
        "cel.bind(gpu, ATTRIBUTES, gpu.model.lowerAscii().matches('^.*h100.*$') && gpu.model in ['H100'])",
        "MEMORY.compareTo(quantity('40Gi')) >= 0 && MEMORY == quantity('81920Mi') && MEMORY.isLessThan(quantity('1T'))",
        "MEMORY.sub(quantity('79Gi')).add(1).asInteger() == 1073741825 && !quantity('1m').isInteger()",
        "ATTRIBUTES.driverVersion.isGreaterThan(semver('550.9.0')) && ATTRIBUTES.driverVersion.major() == 550",
        "!has(device.attributes['other.example.com'].model) && !('other.example.com' in device.capacity) || true",
        "!has(device.attributes['other.example.com'].model) && ATTRIBUTES.?mig.orValue(true)",
    ] {
        assert_eq!(selects(text), Ok(true), "{text}");
    }
    assert_eq!(selects("ATTRIBUTES.model == 'A100'"), Ok(false));
    for (text, error) in [
        ("ATTRIBUTES.colour == 'red'", "colour"),
        ("isURL(ATTRIBUTES.model)", "`isURL`, which berth does not implement"),
        ("ATTRIBUTES.numa", "neither true nor false"),
        ("lists.range(999).all(a, lists.range(999).all(b, true))", "error"),
        ("((", "syntax"),
    ] {
        assert!(selects(text).unwrap_err().contains(error), "{text}: {:?}", selects(text));
    }
}
