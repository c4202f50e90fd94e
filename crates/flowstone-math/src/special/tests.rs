//! The special functions against TensorFlow's values, on each of their branches.

use super::*;

#[track_caller]
fn check(got: f64, want: f64) {
    let close = got == want || (got - want).abs() <= 1e-11 * want.abs() && want.is_finite();
    assert!(close || got.is_nan() && want.is_nan(), "{got} is not {want}");
}

#[test]
fn functions_of_one_argument() {
    check(digamma(0.0), f64::NEG_INFINITY);
    check(digamma(-2.0), f64::NAN);
    check(digamma(-1.3), 2.882540548866);
    check(digamma(0.2), -5.289039896592);
    check(digamma(30.0), 3.384438132686);
    check(erfinv(-1.0), f64::NEG_INFINITY);
    check(erfinv(0.1), 0.08885599049426);
    check(erfinv(0.9999), 2.751063905712);
    check(erfinv(2.0), f64::NAN);
    check(ndtri(1e-30), -11.46402468844);
    check(ndtri(0.4), -0.2533471031358);
    check(ndtri(0.9), 1.281551565545);
    check(ndtri(1.5), f64::NAN);
    check(bessel_i0(-2.0), 2.279585302336);
    check(bessel_i0(40.0), 1.489477479342e+16);
    check(bessel_i0e(0.0), 1.0);
    check(bessel_i0e(500.0), 0.01784570650015);
    check(bessel_i1(-2.0), -1.590636854637);
    check(bessel_i1(0.0), 0.0);
    check(bessel_i1e(29.0), 0.07311311793939);
    check(bessel_i1e(-31.0), -0.07077639283439);
    check(bessel_k0(0.0), f64::INFINITY);
    check(bessel_k0(1e-05), 11.62885698094);
    check(bessel_k0(3.0), 0.03473950438628);
    check(bessel_k0e(0.5), 1.524109385774);
    check(bessel_k0e(900.0), 0.04177133915255);
    check(bessel_k1(1e-05), 99999.99993936);
    check(bessel_k1(3.0), 0.04015643112819);
    check(bessel_k1e(0.5), 2.731009708212);
    check(bessel_k1e(900.0), 0.04179453901303);
    check(dawsn(-0.5), -0.424436383502);
    check(dawsn(6.0), 0.08454268897454);
    check(dawsn(7.0), 0.07218097465824);
    check(expint(-1.0), f64::NAN);
    check(expint(0.0), f64::NEG_INFINITY);
    check(expint(2.0), 4.954234356002);
    check(expint(50.0), 1.058563689713e+20);
    check(fresnel_cos(1.9), 0.3944705348915);
    check(fresnel_cos(-2.1), -0.5815641350608);
    check(fresnel_cos(30.5), 0.4960094672175);
    check(fresnel_sin(1.9), 0.373347317817);
    check(fresnel_sin(-2.1), -0.3742733593781);
    check(fresnel_sin(30.5), 0.5096433300549);
    check(spence(0.2), 1.074794600008);
    check(spence(1.2), -0.1908001377775);
    check(spence(9.0), -3.685676000757);
}

#[test]
fn functions_of_several_arguments() {
    check(zeta(2.0, 1.0), 1.644934066848);
    check(zeta(30.0, 0.5), 1073741824.0);
    check(zeta(3.0, -2.5), 0.05410202582086);
    check(zeta(1.0, 1.0), f64::INFINITY);
    check(zeta(2.5, -0.5), f64::NAN);
    check(polygamma(0.0, 2.0), 0.4227843350985);
    check(polygamma(2.0, 0.7), -6.434992874191);
    check(polygamma(1.5, 1.0), f64::NAN);
    check(igamma(0.5, 0.2), 0.4729107431345);
    check(igamma(3.0, 9.0), 0.9937678048936);
    check(igamma(200.0, 210.0), 0.7639696745012);
    check(igamma(1.0, 0.0), 0.0);
    check(igamma(-1.0, 1.0), f64::NAN);
    check(igammac(0.5, 0.2), 0.5270892568655);
    check(igammac(3.0, 9.0), 0.006232195106377);
    check(igammac(200.0, 210.0), 0.2360303254988);
    check(igammac(1.0, 0.0), 1.0);
    check(igammac(-1.0, 1.0), f64::NAN);
    check(igamma_grad_a(0.5, 0.2), -0.8201614064863);
    check(igamma_grad_a(3.0, 9.0), -0.008695466419743);
    check(igamma_grad_a(200.0, 210.0), -0.0216198810146);
    check(igamma_grad_a(1.0, 0.0), 0.0);
    check(igamma_grad_a(-1.0, 1.0), f64::NAN);
    check(gamma_sample_grad(0.5, 0.2), 0.7940505663308);
    check(gamma_sample_grad(3.0, 9.0), 1.739755412064);
    check(gamma_sample_grad(200.0, 210.0), 1.025447643693);
    check(betainc(2.0, 3.0, 0.1), 0.0523);
    check(betainc(20.0, 0.5, 0.99), 0.528630064515);
    check(betainc(1.0, 1.0, 1.0), 1.0);
    check(betainc(1.0, 1.0, 2.0), f64::NAN);
}
